# A real model learns to read off when an event happens, from lines such as "Ann reads a book from 3 to 14.".
# It runs on a CPU. Only the model is downloaded (270 MB).
model: HuggingFaceTB/SmolLM2-135M-Instruct # a Hugging Face name, or a folder
rounds: 3
reward: iou # a built-in, file.py:function, or a list of them

data: # your own: a JSONL file of {"messages": [...], "answer": ...}
  train: generated:timeline:48
  validation: generated:timeline:32
  test: generated:timeline:48

prompt:
  system: Answer with a time span.
  max_completion_tokens: 16

train:
  steps: 12 # per round; or `epochs`
  prompts_per_step: 2
  group_size: 8 # rollouts per prompt
  learning_rate: 1e-5

score: # how each sample's difficulty is measured after a round
  rollouts: 4
  temperature: 1

filter:
  policy: band # keeps low < score < high
  low: 0
  high: 0.9

select:
  refuse_worse: false # true: a round that lowers the validation score is undone
