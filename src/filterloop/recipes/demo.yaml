# A real model learns to read off when an event happens, from lines such as "Ann reads a book from 3 to 14.".
# It runs on a CPU. Only the model is downloaded (270 MB).
model: HuggingFaceTB/SmolLM2-135M-Instruct # a Hugging Face name, or a folder
rounds: 3
reward: iou # a built-in, file.py:function, or a list of them

data: # your own: a JSONL file of {"messages": [...], "answer": ...}
  train: [generated:timeline:28, generated:unanswerable:12] # the filter has to find that the second teaches nothing
  validation: generated:timeline:32
  test: generated:timeline:48

prompt:
  system: Answer with a time span.
  stop: ["."] # one sentence
  max_completion_tokens: 32

train:
  steps: 12 # per round; or `epochs`
  prompts_per_step: 2
  group_size: 8 # rollouts per prompt
  learning_rate: 1e-5

filter:
  policy: adaptive # draws the samples whose rollouts are likely to differ, and drops those that are solved or out of reach

select:
  refuse_worse: false # true: a round that lowers the validation score is undone
