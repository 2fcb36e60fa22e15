# GRPO on grade-school mathematics.
# It is sized for one 80 GB GPU, with the vllm extra: filterloop check gsm8k --gpus 1x80
model: Qwen/Qwen2.5-1.5B-Instruct
rounds: 4
reward: gsm8k

# The files are in grade_school_math/data of https://github.com/openai/grade-school-math
data:
  train: gsm8k/train.jsonl
  validation: 500 # held out of train
  test: gsm8k/test.jsonl

prompt:
  template: "{prompt}\nWork it out step by step, then give the final number after \"####\"."
  max_tokens: 512
  max_completion_tokens: 512

train:
  steps: 30
  prompts_per_step: 64
  prompts_per_update: 16
  group_size: 8
  learning_rate: 2e-6
  loss: # DAPO's: a wider upper clip, the mean over tokens, and no KL term
    clip_high: 0.28
    average: token-mean

select:
  refuse_worse: true
  tolerance: 0.02 # about one standard error on 500 problems
  patience: 2
