# Time-R1's filter loop: temporal grounding in video, with the pool filtered after each epoch.
# The paths are those of a checkout of https://github.com/xiaomi-research/time-r1, with its videos downloaded.
# It is sized for two 80 GB GPUs, one for each prompt of a step: filterloop check time-r1 --gpus 2x80
model: Qwen/Qwen2.5-VL-3B-Instruct
rounds: 5
seed: 42

data:
  train: dataset/timer1/annotations/train_2k5.json
  validation: null # it has none, and trains on every row
  test: dataset/timer1/annotations/tvgbench.json
  media_root: . # where the rows' ./dataset/timer1/videos/... start
  # Time-R1 applies crops when it filters, but not when it trains or tests, and it crops again the clips that are
  # already cut. Here every stage sees the same part of a video, and a clip of its crop's length counts as cut.
  already_cut: auto

reward:
  - {name: iou_v2, shaping: true, options: {mode: time-r1}}
  - {name: format, options: {mode: time-r1}}
  # As in Time-R1, difficulty is the plain IoU, which is not trained on.
  - {name: iou, score_only: true, options: {mode: time-r1-difficulty}}

prompt:
  # This asks what Time-R1's v1 prompt asks, in other words; paste that one to compare with its figures.
  # Time-R1 changes the query and puts it before the video in training only. Here all stages get one prompt.
  template: |-
    Find when this happens in the video: "{prompt}"

    First reason inside <think> </think> tags, and put each time range that you consider inside <timestep> </timestep> tags.

    Then give the start and the end in seconds, to two decimals, as "start to end" inside <answer> </answer> tags, for example <answer>8.25 to 14.70</answer>.
  max_tokens: 8192
  max_completion_tokens: 1024

media:
  fps: 2
  min_frames: 4
  max_frames: 768
  video_pixels: 2809856 # 3584 tokens of 28 x 28
  min_frame_pixels: 12544 # 16 tokens
  max_frame_pixels: 602112 # 768 tokens
  cache_gb: 180 # a video's frames take up to 17 MB, and its features 37 MB

train:
  epochs: 1
  prompts_per_step: 2
  group_size: 8
  temperature: 1
  top_k: 50 # Time-R1 gets this from transformers' defaults
  max_completion_tokens: 200 # its script has 20, which barely fits the tags and cuts all reasoning off
  # Its files are sorted for this, but its trainer shuffles even when told not to. `shuffled` does as it does.
  order: easiest-first
  learning_rate: 1e-6
  weight_decay: 0
  max_grad_norm: 1
  schedule: {kind: linear}
  loss:
    kl_weight: 0.04
    kl: k3-unclamped
    advantage_epsilon: 1e-4
    average: group-mean-token-mean
    importance_cap: null # it weights no token for the way that it was sampled
  freeze_vision: true # fix_vit: the merger is still trained
  checkpoint: earliest

per_round:
  0: {train.schedule.stretch: 5} # its first round plans five epochs, and stops after one

score:
  rollouts: 1
  temperature: 0

filter:
  policy: time-r1 # 0070_all: keeps 0 < IoU <= 0.7
  max_samples: 2500
