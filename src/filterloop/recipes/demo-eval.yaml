# Whether a process reward model (PRM) helps, on a CPU: filterloop evaluate demo-eval. Nothing is downloaded.
# The tiny model guesses a span such as "3 to 14". The PRM learns to judge its two steps, the start and the end.
model: generated:tiny # a Hugging Face name, or a folder

prompt:
  max_completion_tokens: 8

evaluate:
  train_prm:
    data: generated:one-event-steps:8000 # your own: a file with prompt, completions and labels
    separator: " to "
    epochs: 3
    learning_rate: 2e-3
  suites:
    spans:
      data: generated:one-event:200
      reward: iou
  arms:
    greedy: {} # the first is the baseline
    majority: {strategy: majority, n: 8}
    random: {strategy: random, n: 8} # what the candidates are worth without the PRM
    guided: {strategy: best-of-n, n: 8, prm: {aggregation: product}}

infer:
  engine: transformers
  shards: 1
