# A small Qwen2.5-VL learns to find when a red square is on screen, in clips that also show a blue one.
# The model and the clips are made on the spot. It runs on a CPU, and nothing is downloaded.
model: generated:tiny-video # or a Qwen2-VL, Qwen2.5-VL, Qwen3-VL or SmolVLM2
rounds: 3
reward: iou

data: # your own: a JSONL file of {"video": "clip.mp4", "question": "...", "answer": [start, end]}
  train: generated:clips:256
  validation: generated:clips:64
  test: generated:clips:128

prompt:
  max_completion_tokens: 6

media:
  fps: 2
  min_frame_pixels: 3136 # the clips are 56 x 56, and need not be enlarged

train:
  steps: 150
  prompts_per_step: 8
  group_size: 8
  learning_rate: 1e-4
  freeze_vision: true # its merger is still trained

infer:
  engine: transformers
