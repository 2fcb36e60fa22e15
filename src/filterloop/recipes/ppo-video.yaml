# align-anything's PPO on video, with its settings for Qwen2-VL: filterloop align ppo-video
# It reads NExTQA_preference's and NExTQA's files, with the videos at their `video_path`.
# It is sized for eight 80 GB GPUs, with the deepspeed extra: filterloop check ppo-video --gpus 8x80
model: Qwen/Qwen2-VL-7B-Instruct
rounds: 3 # its three epochs, one in each
seed: 42

# With a reward model and a critic of align-anything's, that stage is skipped:
# reward: {model: ./outputs/rm/slice_end}
# and, under train.ppo, critic: ./outputs/rm/slice_end

align:
  preferences: NExTQA_preference/train.json
  held_out: 0.05 # align-anything holds nothing out
  max_tokens: 4096
  sft:
    enabled: false # its PPO starts from the instruction-tuned model
  reward_model:
    epochs: 3
    batch_size: 8 # one pair on each of eight devices
    learning_rate: 3e-5
    regularization: 0.001

prompt: # 2,048 tokens in all
  max_tokens: 1792
  max_completion_tokens: 256

media:
  video_pixels: 1204224 # 1,536 tokens

train:
  algorithm: ppo
  epochs: 1
  prompts_per_step: 16 # two on each of eight devices
  group_size: 1
  temperature: 1
  top_p: 1
  top_k: 50 # transformers' default, which align-anything leaves in force
  learning_rate: 5e-7
  betas: [0.9, 0.95]
  # align-anything's falls once over all epochs. For that, carry the schedule and give its total_steps.
  schedule: {kind: cosine, warmup_share: 0.03}
  freeze_vision: true
  save_steps: 300
  loss: {clip_low: 0.2, clip_high: 0.2}
  carry: {optimizer: true, reference: true}
  ppo: # the critic starts as the reward model
    critic_learning_rate: 5e-7
    kl_weight: 0.02
    reward_clip: 50
    value_clip: 5
    gamma: 1
    gae_lambda: 0.95
    ptx:
      data: NExTQA/train.json # `data.media_root` does not apply to it: it has a `media_root` of its own
      weight: 16
      limit: 25000

filter:
  policy: none # as in align-anything. With `adaptive`, raise train.group_size

compute:
  strategy: zero3
