# GRPO on Python problems, whose tests run in a sandbox. It needs bubblewrap on each host.
# It is sized for one 80 GB GPU, with the vllm extra: filterloop check code --gpus 1x80
model: Qwen/Qwen2.5-Coder-1.5B-Instruct
rounds: 4
reward: code

# The file is mbpp/mbpp.jsonl of https://github.com/google-research/google-research
# The splits are drawn from all its rows, so these test scores do not compare with published ones.
data:
  train: mbpp/mbpp.jsonl
  validation: 100
  test: 200

prompt:
  template: "{prompt}\nIt must pass this test:\n{row.test_list[0]}\nReply with one block of Python."
  max_tokens: 1024
  max_completion_tokens: 768

train:
  steps: 20
  prompts_per_step: 32
  prompts_per_update: 16
  group_size: 8
  learning_rate: 2e-6
  loss: {clip_high: 0.28}
