# Time-R1's loop in miniature, on a tiny model that is built on the spot. Nothing is downloaded.
model: generated:tiny
rounds: 2
reward: iou

data:
  train: generated:timeline:32
  validation: generated:timeline:16
  test: generated:timeline:16

prompt:
  max_completion_tokens: 8

train:
  epochs: 1
  prompts_per_step: 6
  group_size: 4
  learning_rate: 1e-4

# One greedy answer per sample, as in Time-R1.
score:
  rollouts: 1
  temperature: 0

filter:
  policy: time-r1 # keeps 0 < score <= 0.7

infer:
  engine: transformers
  shards: 1
  chunk_size: 8
