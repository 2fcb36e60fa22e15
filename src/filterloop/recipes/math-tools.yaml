# GRPO on competition mathematics, with a sandboxed Python as a tool. It needs bubblewrap on each host.
# It is sized for one 80 GB GPU, with the vllm extra: filterloop check math-tools --gpus 1x80
model: Qwen/Qwen2.5-1.5B-Instruct
rounds: 4
tools: [python]
max_turns: 5
reward: math

data:
  train: math/train.jsonl # rows of a `problem` and its `answer` or `solution`, as MATH has
  validation: 500
  test: math/test.jsonl

prompt:
  system: Solve the problem step by step. Use Python for calculations. Put the final answer in \boxed{}.
  max_tokens: 1024
  max_completion_tokens: 3072 # all turns together, with what Python prints

episodes:
  concurrency: 16 # programs that run at once; about one for each core

train:
  steps: 30
  prompts_per_step: 64
  prompts_per_update: 16
  group_size: 8
  learning_rate: 2e-6
  loss: {clip_high: 0.28}
