"""The table of Time-R1's `main.py`, whose other defaults are those of TRL 0.17."""

from fractions import Fraction
from typing import Any

from filterloop.config.yaml_text import parse_yaml
from filterloop.migration.common import process_count
from filterloop.migration.hf_trainer import flags_in_file, length_settings, trainer_rows
from filterloop.migration.table import Settings, System, Values, implied, mapped, needless, same, unsupported
from filterloop.recipes import RECIPES

_SHORTEST_WITH_REASONING = 64
_ONE_UPDATE = Fraction(1)


def _recipe() -> Any:
    return parse_yaml(RECIPES["time-r1"].read_bytes())


@mapped({"train_data_path": str}, "`data.train`, with `data.media_root` at the working directory")
def _data(values: Values) -> Settings:
    return {"data.train": values["train_data_path"] or [], "data.media_root": "."}


@mapped(
    {"reward_funcs": ["iou", "format"]},
    "`reward`, in the mode `time-r1`. Difficulty is the plain IoU, which is not trained on",
)
def _reward(values: Values) -> Settings:
    known = [name for name in values["reward_funcs"] if name in ("iou", "iou_v2", "format")]
    if known != values["reward_funcs"]:
        values.refuse("reward_funcs", "Only iou, iou_v2 and format are carried over. Name yours as file.py:function")
    trained = [
        {"name": name, **({} if name == "format" else {"shaping": True}), "options": {"mode": "time-r1"}}
        for name in known
    ]
    return {"reward": trained and [*trained, *(part for part in _recipe()["reward"] if part.get("score_only"))]}


@mapped({"prompt_type": "v1"}, "`prompt.template`: the recipe's wording of `v1`")
def _template(values: Values) -> Settings:
    values.note("prompt.template asks what Time-R1's prompt asks, in other words. Paste that one to compare figures.")
    return {"prompt.template": values.choose("prompt_type", {"v1": _recipe()["prompt"]["template"]})}


@mapped({"max_completion_length": 256}, "`train.max_completion_tokens`")
def _completion_length(values: Values) -> Settings:
    if (tokens := values["max_completion_length"]) < _SHORTEST_WITH_REASONING:
        values.note(f"train.max_completion_tokens is {tokens}, which cuts all reasoning off. The recipe has 200.")
    return {"train.max_completion_tokens": tokens}


@mapped(
    {"num_train_epochs": 3.0, "max_steps": -1, "is_early_stopping": False},
    "with early stopping, the filter script's five `rounds` of one epoch, with the epochs as round 0's "
    "`train.schedule.stretch`; without, one round of `train.epochs` or `train.steps`",
)
def _length(values: Values) -> Settings:
    length = length_settings(values, _ONE_UPDATE)
    if not values["is_early_stopping"]:
        return {"rounds": 1, **length}
    loop = {"rounds": 5, "train.epochs": 1, "train.checkpoint": "earliest"}
    if "train.steps" in length:
        values.refuse("max_steps", "With early stopping, a round is one epoch")
        return loop
    return loop | {"per_round": {0: {"train.schedule.stretch": length["train.epochs"]}}}


@mapped(
    {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1},
    "`train.prompts_per_step`: their product, times the processes",
)
def _batch(values: Values) -> Settings:
    each = values["per_device_train_batch_size"] * values["gradient_accumulation_steps"]
    return {"train.prompts_per_step": each * process_count(values, assumed=1)}


@mapped({"is_curriculum_learning": False}, "`train.order`: `easiest-first` or `shuffled`")
def _order(values: Values) -> Settings:
    return {"train.order": "easiest-first" if values["is_curriculum_learning"] else "shuffled"}


@mapped({"use_grpo": False}, "`train.loss.average`: `seq-mean-token-mean` or `group-mean-token-mean`")
def _average(values: Values) -> Settings:
    return {"train.loss.average": "seq-mean-token-mean" if values["use_grpo"] else "group-mean-token-mean"}


@mapped({"fix_vit": False}, "`train.freeze_vision`. As in Time-R1, it does nothing under LoRA")
def _frozen_tower(values: Values) -> Settings:
    return {} if values["use_peft"] else {"train.freeze_vision": values["fix_vit"]}


_ROWS = (
    _data,
    _reward,
    _template,
    same("max_prompt_length", int, "prompt.max_tokens"),
    _length,
    _batch,
    _order,
    _completion_length,
    same("temperature", 0.9, "train.temperature"),
    same("beta", 0.04, "train.loss.kl_weight"),
    _average,
    _frozen_tower,
    *trainer_rows(lambda values: _ONE_UPDATE),
    implied(
        "`train.top_k: 50`, `train.loss.kl: k3-unclamped`, no `train.loss.importance_cap`, and `media.fps: 2`",
        {"train.top_k": 50, "train.loss.kl": "k3-unclamped", "train.loss.importance_cap": None}
        | {"media.fps": 2, "media.max_frames": 768},
    ),
    implied(
        "one greedy answer of up to 1,024 tokens for each sample, and `filter.policy: time-r1` with 2,500 samples",
        {"prompt.max_completion_tokens": 1024, "score.rollouts": 1, "score.temperature": 0}
        | {"filter.policy": "time-r1", "filter.max_samples": 2500},
    ),
    unsupported(
        {"slide_window": False, "sliding_window_length": 4096, "max_window_layers": 2},
        "Attention is over the whole prompt",
    ),
    needless(
        "video_folder dataset_name eval_data_path max_pixels min_pixels epsilon epsilon_high top_p top_k "
        "num_iterations loss_type scale_rewards eval_strategy eval_steps",
        "Time-R1 trains the same whatever it is",
    ),
    needless("preprocessed_data_path", "Decoded frames are cached, up to `media.cache_gb`"),
)

TIME_R1 = System(
    name="time-r1",
    title="Time-R1",
    syntax="argparse",
    rows=_ROWS,
    required={"model": "--model_name_or_path", "data.train": "--train_data_path", "reward": "--reward_funcs iou"},
    curriculum=(
        "This is Time-R1's own filter, which keeps 0 < IoU <= 0.7 between rounds. To turn filterloop's curriculum on, "
        "set it to `adaptive`, with `train.order: shuffled`."
    ),
    from_file=flags_in_file,
)
