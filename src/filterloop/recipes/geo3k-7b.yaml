# Geometry3K with a 7B model.
# It is sized for eight 80 GB GPUs, with the vllm extra: filterloop check geo3k-7b --gpus 8x80
extends: geo3k
model: Qwen/Qwen2.5-VL-7B-Instruct
rounds: 4

filter:
  policy: adaptive

train:
  steps: 25
  order: shuffled
  engine: vllm
  micro_batch_tokens: 8192

infer:
  engine: vllm
  vllm:
    max_num_batched_tokens: 8192

recovery: # a resume point is 100 GB, and all GPUs wait while it is written
  checkpoint_minutes: 60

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
