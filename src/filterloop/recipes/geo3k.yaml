# verl's GRPO on Geometry3K's diagrams, from the parquet files that verl's own preparation writes.
# It is sized for eight 80 GB GPUs, with the vllm extra: filterloop check geo3k --gpus 8x80
model: Qwen/Qwen2.5-VL-3B-Instruct
rounds: 1

data:
  train: geo3k/train.parquet
  validation: geo3k/test.parquet # as in verl

reward: # a row's data_source chooses
  - {name: geo3k, sources: [hiyouga/geometry3k], options: {mode: verl}}
  - {name: gsm8k, sources: [openai/gsm8k], options: {mode: verl}}

prompt:
  max_tokens: 1024 # longer prompts are set aside, as by filter_overlong_prompts; image tokens count
  max_completion_tokens: 2048

train:
  steps: 100
  prompts_per_step: 512 # verl leaves out an epoch's last, short batch; here no sample goes untrained
  prompts_per_update: 32
  group_size: 5
  temperature: 1
  order: pool # the file's
  learning_rate: 1e-6
  weight_decay: 0.01
  max_grad_norm: 1
  loss:
    clip_low: 0.2
    clip_high: 0.2
    dual_clip: 3
    kl_weight: 0.01
    kl: k3 # low_var_kl
    advantage_epsilon: 1e-6
    importance_cap: null # verl does not correct for vLLM's arithmetic; 2 does
    average: token-mean # over the whole update, so that micro-batches do not change it; verl averages within each

# verl does not filter. To let filterloop, set `rounds: 4`, `train.steps: 25` and `filter.policy: adaptive`.
filter:
  policy: none
