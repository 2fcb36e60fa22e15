"""The memory that passes through a model take, at the longest lengths that the settings allow.

Each count follows the tensors that the code holds at one time. `benchmarks/memory.py` holds it to measured peaks.
"""

from filterloop.config.strategies import StrategyName
from filterloop.memory.state import TrainedState
from filterloop.memory.workloads import Workload
from filterloop.records.shapes import ModelShape

_FLOAT32 = 4
# TRL's fused output layer computes tiles of this many tokens and vocabulary entries.
_TILE_TOKENS, _TILE_WORDS, TILE_WORDS_ON_A_CPU = 4096, 32768, 1024
# Drawing a token keeps about five float32 copies of its logits.
BYTES_PER_LOGIT = 5 * _FLOAT32
REWARD_PASS_TOKENS = 8192
PREFILL_TOKENS = 16384


def forward_bytes(work: Workload, shape: ModelShape, tokens: int) -> float:
    """A pass without gradients holds one layer's results at a time. A tower takes one prompt's media at a time."""
    per_token = 3 * shape.mlp_width + 4 * shape.width + shape.query_width + shape.key_value_width
    tower = 0
    if work.has_media and (vision := shape.vision):
        tower = work.longest_prompt_tokens * vision.patches_per_token * (3 * vision.mlp_width + 10 * vision.width)
    return work.number_bytes * max(tokens * per_token, tower)


def cache_bytes(shape: ModelShape, tokens: int, number_bytes: int) -> float:
    """Return the size of one sequence's KV cache."""
    cached = shape.full_layers * tokens + shape.sliding_layers * min(tokens, shape.window)
    return number_bytes * shape.key_value_width * cached


def recurrent_bytes(shape: ModelShape) -> float:
    """Return the size of one sequence's recurrent state."""
    return _FLOAT32 * shape.state_size


def decoding_bytes(work: Workload) -> float:
    """Return the peak memory of the largest batch in the transformers engine."""
    config, train = work.config, work.config.train
    evaluation = _batch_bytes(work, config.infer.batch_size, 1, config.prompt.max_completion_tokens)
    if not work.trains:
        return evaluation
    rows = min(config.infer.batch_size, work.prompts_per_rank * train.group_size)
    step = _batch_bytes(work, rows, train.group_size, config.training_completion_tokens)
    return max(step, evaluation) if train.eval_steps or train.checkpoint == "best" else step


def _batch_bytes(work: Workload, rows: int, group: int, completion: int) -> float:
    shape, size, prompt = work.model, work.number_bytes, work.longest_prompt_tokens
    if work.config.has_episodes:
        # In later turns, each episode's history is a prompt of its own.
        group, prompt = 1, prompt + completion
    if work.shares_prompts:
        prompts = -(-rows // group)
        cache = prompts * cache_bytes(shape, prompt, size) + rows * cache_bytes(shape, completion, size)
        prefilled = min(prompts * prompt, max(prompt, PREFILL_TOKENS))
    else:
        cache = rows * (cache_bytes(shape, prompt + completion, size) + recurrent_bytes(shape))
        prefilled = rows * prompt
    return cache + max(forward_bytes(work, shape, prefilled), rows * shape.vocabulary * BYTES_PER_LOGIT)


def update_bytes(work: Workload, strategy: StrategyName, shape: ModelShape, state: TrainedState) -> float:
    """Return what the largest micro-batch takes, beside the weights, the gradients and Adam's state."""
    settings, size = work.config.train, work.number_bytes
    tokens, scored_tokens, is_only_pass = _largest_pass(work)
    is_dense = (
        shape.has_dense_layers
        and work.kind == "train"
        and work.shares_prompts
        and not settings.lora
        and strategy != "zero3"
    )
    recomputes = not work.on_cpu if settings.gradient_checkpointing == "auto" else settings.gradient_checkpointing
    # A layer keeps these for its backward pass: its norms' and its attention's results, and three of the MLP's.
    per_token = 5 * shape.width + 2 * shape.query_width + shape.key_value_width + 3 * shape.mlp_width
    if not is_dense:
        # Autograd also keeps the activation function's result, and RoPE's rotated halves.
        per_token += shape.mlp_width + shape.query_width
    layer = size * tokens * per_token
    kept: float = shape.layers * (size * tokens * (shape.width + shape.query_width) if recomputes else layer)
    # The MLP's backward pass makes two more tensors of its size, and the layer's own gradients.
    backward = (layer if recomputes else 0) + size * tokens * 2 * (shape.mlp_width + shape.width)
    # An adapter on stacked experts is added to their weights, which then get a full gradient too.
    backward += 0 if settings.lora and not shape.has_experts else (size + _FLOAT32) * shape.layer_parameters
    if strategy == "ddp" and size != _FLOAT32 and not settings.lora and not (is_dense and recomputes):
        # Autocast keeps its copies of the float32 weights until the pass ends.
        kept += size * (shape.parameters - shape.other_parameters)
    kept += _tower_bytes(work, shape, tokens, recomputes=recomputes)

    has_output = not state.scores
    # Triton's kernel works in the tile. On a CPU, torch's operations make three copies of it.
    tile = (
        min(scored_tokens, _TILE_TOKENS)
        * min(shape.vocabulary, TILE_WORDS_ON_A_CPU if work.on_cpu else _TILE_WORDS)
        * (size + (3 * _FLOAT32 if work.on_cpu else 0))
    )
    table_gradient = 0 if settings.lora else _FLOAT32 * shape.vocabulary * shape.width
    # The output layer's gradient waits for that of the embeddings, if they are one tensor.
    waiting = table_gradient if has_output and shape.ties_embeddings else 0
    at_first = kept + max(tile + table_gradient if has_output else 0, backward + waiting)
    if is_only_pass and not state.keeps_gradients:
        # The gradients then grow as the kept results are freed.
        return max(at_first - state.gradients, backward, waiting)
    return max(at_first, table_gradient + waiting)


def _largest_pass(work: Workload) -> tuple[int, int, bool]:
    """Return the largest micro-batch's tokens, how many reach the output layer, and whether it is a rank's only one."""
    settings, prompt = work.config.train, work.longest_prompt_tokens
    budget = settings.micro_batch_tokens
    prompts = min(settings.prompts_per_update or settings.prompts_per_step, settings.prompts_per_step)
    prompts = -(-prompts // work.hardware.processes)
    if work.kind != "train":
        # A row's replies stay in one pass.
        has_pairs = work.kind == "reward_model" or work.imitates_both_replies
        row = prompt * (2 if has_pairs else 1)
        tokens = min(prompts * row, max(row, budget))
        return tokens, tokens, tokens == prompts * row
    completion = work.config.training_completion_tokens
    answers = settings.group_size * completion
    if work.shares_prompts:
        everything, least = prompts * (prompt + answers), prompt + max(completion, min(answers, budget // 4))
    else:
        everything, least = prompts * (settings.group_size * prompt + answers), prompt + completion
    if settings.mixes_in_ptx:
        return max(least, budget), budget, False
    tokens = min(everything, max(least, budget))
    return tokens, min(tokens, prompts * answers), tokens == everything


def _tower_bytes(work: Workload, shape: ModelShape, tokens: int, *, recomputes: bool) -> float:
    if not (work.has_media and (vision := shape.vision)):
        return 0
    settings, size = work.config.train, work.number_bytes
    patches = vision.patches_per_token * min(tokens, work.prompts_per_rank * work.longest_prompt_tokens)
    casts = 0 if size == _FLOAT32 or settings.lora else size * vision.parameters
    if settings.lora or settings.freeze_vision:
        # Only the merger's inputs are kept. The tower itself has run before the decoder's results pile up.
        return max(casts, 3 * size * patches * vision.width)
    layer = size * patches * (12 * vision.width + 3 * vision.mlp_width)
    return casts + (vision.layers * _FLOAT32 * patches * vision.width + layer if recomputes else vision.layers * layer)
