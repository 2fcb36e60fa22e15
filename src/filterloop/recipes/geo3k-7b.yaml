# Geometry3K with a 7B model on eight 80 GB GPUs. It needs the vllm extra.
extends: geo3k
model: Qwen/Qwen2.5-VL-7B-Instruct
rounds: 4

filter:
  policy: adaptive

# By arithmetic, each GPU holds 17 GB of weights, gradients and Adam's state, 2 GB of the KL reference and 32 GB for
# vLLM, which leaves about 29 GB for activations. `filterloop check --trial` measures it.
train:
  steps: 25
  order: shuffled
  engine: vllm
  vllm_memory_share: 0.4 # 17 GB of it are vLLM's own copy of the weights
  micro_batch_tokens: 8192

infer:
  engine: vllm
  vllm:
    gpu_memory_utilization: 0.85
    max_num_batched_tokens: 8192

recovery: # a resume point is 100 GB, and all GPUs wait while it is written
  checkpoint_minutes: 60
  grace_seconds: 900

# To move to other machines, change this block alone.
compute:
  launcher: local # or hostfile, ray or slurm
  processes: 8
  strategy: fsdp2 # or zero3, with the deepspeed extra
  offload: none # `optimizer` frees 8 GB of each GPU
  tensor_parallel: 1 # the model fits on one GPU, so inference has eight shards
  train:
    env: {NCCL_DEBUG: WARN}
    collective_timeout_minutes: 60 # a rank waits for the others' longest answers
    sbatch: {time: "24:00:00", mem: 0} # for slurm: all of the node's memory
  infer:
    sbatch: {time: "2:00:00", mem: 64G}
