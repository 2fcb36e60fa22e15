# Anthropic's helpful and harmless dialogues, as verl prepares them: filterloop align hh-rlhf
# It is sized for one 80 GB GPU: filterloop check hh-rlhf --gpus 1x80
model: Qwen/Qwen2.5-0.5B-Instruct
rounds: 3

align:
  preferences: hf://datasets/Dahoas/full-hh-rlhf/data/train-*.parquet
  held_out: 0.25 # by prompt, where verl takes the last quarter of the rows
  max_tokens: 1024 # longer pairs are set aside
  sft:
    replies: both # as verl does; or `chosen`
    epochs: 1
    batch_size: 64
  reward_model:
    epochs: 1 # the default is align-anything's 3
    batch_size: 64

prompt:
  max_tokens: 768
  max_completion_tokens: 256

train:
  algorithm: ppo
  steps: 200 # per round
  prompts_per_step: 64
  group_size: 2 # PPO needs only 1, but the filter learns from how a prompt's rollouts differ
  learning_rate: 1e-6
  betas: [0.9, 0.95]
  ppo:
    critic_learning_rate: 1e-5 # it starts as the reward model
    ptx: # the chosen replies, without the held-out pairs'. verl mixes nothing in: for that, `data: null`
      data: hf://datasets/Dahoas/full-hh-rlhf/data/train-*.parquet
  carry:
    optimizer: true
    reference: true # KL is measured against the SFT model in every round
