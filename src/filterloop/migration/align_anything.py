"""The table of align-anything's PPO trainers, whose defaults differ by modality."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from filterloop.errors import BadInput
from filterloop.migration.common import (
    IN_THE_STORE,
    LAUNCHER_ROWS,
    NO_CURRICULUM,
    dataset_sources,
    deepspeed_settings,
    process_count,
    trackers,
)
from filterloop.migration.table import (
    Settings,
    System,
    Values,
    choice,
    implied,
    mapped,
    needless,
    same,
    unsupported,
)


@dataclass(frozen=True)
class _Modality:
    actor_lr: float
    critic_lr: float
    actor_weight_decay: float
    completion_share: float
    """The share of `model_max_length` that a completion gets. align-anything limits only the sum."""


_VIDEO = "text_video_to_text"
_MODALITIES = {
    _VIDEO: _Modality(5e-7, 5e-7, 0.0, 1 / 8),
    "text_image_to_text": _Modality(1e-5, 5e-6, 0.01, 1 / 4),
    "text_to_text": _Modality(1e-5, 5e-6, 0.01, 1 / 2),
}
_PIXELS_PER_TOKEN = 28 * 28
_TEXT_BESIDE_VIDEO = 256
_PTX_ROWS = 25_000


def _modality(values: Values) -> str:
    if not (module := values["module"]):
        values.note("The defaults are the video trainer's. For another's, add the script's --module.")
        return _VIDEO
    found = re.fullmatch(r"align_anything\.trainers\.(\w+)\.ppo", module)
    if not found or found[1] not in _MODALITIES:
        raise BadInput(f"--module must be align_anything.trainers.NAME.ppo, where NAME is {' or '.join(_MODALITIES)}.")
    return found[1]


def _by_modality(values: Values, flag: str) -> Any:
    return values[flag] if values.is_given(flag) else getattr(_MODALITIES[_modality(values)], flag)


def _is_as_in_the_recipe(values: Values) -> bool:
    """The recipe follows the video trainer from before March 2025, when save_interval went and its batch was halved."""
    return values.is_given("save_interval") and _modality(values) == _VIDEO


def _sources(values: Values, kind: str, subset: str) -> list[str] | None:
    if not (name := values[f"{kind}_datasets"]):
        return None
    files = [file for text in values[f"{kind}_data_files"] or () for file in str(text).split(",")]
    return dataset_sources(values, name, values[subset], None if files else values[f"{kind}_split"], files)


def _dataset_flags(kind: str, subset: str) -> dict[str, type]:
    return {f"{kind}_datasets": str, subset: str, f"{kind}_split": str, f"{kind}_data_files": list}


@mapped(
    {"module": str},
    "it chooses the defaults: those of the text, image or video trainer. Without it, the video trainer's",
)
def _module(values: Values) -> Settings:
    return {"train.algorithm": "ppo"} if _modality(values) else {}


@mapped({"reward_model_name_or_path": str}, "`reward.model`")
def _reward(values: Values) -> Settings:
    return {"reward": [{"model": model}] if (model := values["reward_model_name_or_path"]) else []}


@mapped(_dataset_flags("train", "train_name"), "`data.train`")
def _training_data(values: Values) -> Settings:
    return {"data.train": _sources(values, "train", "train_name") or []}


@mapped(_dataset_flags("eval", "eval_subset"), "`data.validation`")
def _validation_data(values: Values) -> Settings:
    return {"data.validation": _sources(values, "eval", "eval_subset")}


@mapped(
    _dataset_flags("ptx", "ptx_subset") | {"ptx_size": int, "ptx_coeff": 16.0},
    "`train.ppo.ptx.data`, `train.ppo.ptx.limit`, `train.ppo.ptx.weight`",
)
def _ptx(values: Values) -> Settings:
    if not (sources := _sources(values, "ptx", "ptx_subset")):
        return {}
    return {
        "train.ppo.ptx.data": sources,
        "train.ppo.ptx.limit": values["ptx_size"] or (_PTX_ROWS if _is_as_in_the_recipe(values) else None),
        "train.ppo.ptx.weight": values["ptx_coeff"],
    }


@mapped(
    {"model_max_length": 2048, "max_new_tokens": int},
    "`prompt.max_tokens` and `prompt.max_completion_tokens` share the length. A completion gets a half for text, a "
    "quarter for images and an eighth for video, where `media.video_pixels` fits the rest",
)
def _lengths(values: Values) -> Settings:
    total, modality = values["model_max_length"], _modality(values)
    completion = values["max_new_tokens"] or int(total * _MODALITIES[modality].completion_share)
    settings = {"prompt.max_tokens": total - completion, "prompt.max_completion_tokens": completion}
    video_tokens = max(total - completion - _TEXT_BESIDE_VIDEO, (total - completion) // 2)
    return settings | ({"media.video_pixels": video_tokens * _PIXELS_PER_TOKEN} if modality == _VIDEO else {})


def _device_batches(values: Values) -> tuple[int, int]:
    """Return a device's prompts in one rollout and in one micro-batch."""
    usual = 2 if _is_as_in_the_recipe(values) else 1
    return values["per_device_prompt_batch_size"] or usual, values["per_device_train_batch_size"] or usual


@mapped(
    {"per_device_prompt_batch_size": int, "per_device_train_batch_size": int, "gradient_accumulation_steps": 1},
    "`train.prompts_per_step` and `train.prompts_per_update`, over all processes. A device has 1 prompt by default, "
    "or 2 in the earlier video trainer, which is known by `--save_interval`",
)
def _batches(values: Values) -> Settings:
    (rollout, micro_batch), processes = _device_batches(values), process_count(values, assumed=8)
    step, update = rollout * processes, micro_batch * values["gradient_accumulation_steps"] * processes
    return {"train.prompts_per_step": max(step, update), "train.prompts_per_update": update if update < step else None}


@mapped(
    {"eval_strategy": "epoch", "eval_interval": 10},
    "with `steps` and `--eval_datasets`: `train.eval_steps`, in batches of rollouts. Validation also ends each round",
)
def _validation_interval(values: Values) -> Settings:
    if values["eval_strategy"] != "steps" or not values["eval_datasets"]:
        return {}
    return {"train.eval_steps": _in_our_steps(values, values["eval_interval"])}


@mapped({"save_interval": int}, "`train.save_steps`, in batches of rollouts")
def _save_interval(values: Values) -> Settings:
    return {"train.save_steps": _in_our_steps(values, steps)} if (steps := values["save_interval"]) else {}


def _in_our_steps(values: Values, steps: int) -> int:
    rollout, micro_batch = _device_batches(values)
    prompts = max(rollout, micro_batch * values["gradient_accumulation_steps"])
    # align-anything counts each pass over a micro-batch as a step. Only its text trainer splits a rollout into several.
    at_once = micro_batch if _modality(values) == "text_to_text" else rollout
    theirs_in_ours = Fraction(prompts * values["update_iters"], at_once)
    return math.ceil(steps / theirs_in_ours)


@mapped(
    {"actor_lr": float, "critic_lr": float, "actor_weight_decay": float},
    "`train.learning_rate`, `train.ppo.critic_learning_rate`, `train.weight_decay`. By default 5e-7, 5e-7 and 0 for "
    "video, and otherwise 1e-5, 5e-6 and 0.01",
)
def _rates(values: Values) -> Settings:
    settings = ("train.learning_rate", "train.ppo.critic_learning_rate", "train.weight_decay")
    return {key: _by_modality(values, flag) for key, flag in zip(settings, _rates.flags, strict=True)}


@mapped({"adam_betas": [0.9, 0.95]}, "`train.betas`")
def _betas(values: Values) -> Settings:
    return {"train.betas": _split(values["adam_betas"], float, "--adam_betas")}


@mapped({"clip_range_ratio": 0.2}, "`train.loss.clip_low`, `train.loss.clip_high`")
def _clip(values: Values) -> Settings:
    return dict.fromkeys(("train.loss.clip_low", "train.loss.clip_high"), values["clip_range_ratio"])


@mapped({"freeze_vision_tower": True}, "`train.freeze_vision`")
def _frozen_tower(values: Values) -> Settings:
    return {} if _modality(values) == "text_to_text" else {"train.freeze_vision": values["freeze_vision_tower"]}


@mapped({"use_lora": False, "r": 16, "lora_alpha": 16.0, "target_modules": ["q_proj", "v_proj"]}, "`train.lora`")
def _lora(values: Values) -> Settings:
    if not values["use_lora"]:
        return {}
    modules = _split(values["target_modules"], str, "--target_modules")
    return {"train.lora.rank": values["r"], "train.lora.alpha": values["lora_alpha"], "train.lora.modules": modules}


@mapped({"bf16": bool}, "`compute.dtype`")
def _dtype(values: Values) -> Settings:
    return {} if values["bf16"] is None else {"compute.dtype": "bfloat16" if values["bf16"] else "float32"}


@mapped({"ds_cfgs": "ds_z3_config.json"}, "`compute.strategy` and `compute.offload`, or `compute.deepspeed` for a path")
def _deepspeed(values: Values) -> Settings:
    return deepspeed_settings(values, "ds_cfgs")


def _split(items: list[Any], kind: type, flag: str) -> list[Any]:
    """align-anything also takes a list without its brackets."""
    try:
        return [kind(part) for item in items for part in str(item).split(",") if part]
    except ValueError:
        raise BadInput(f"{flag} takes numbers with commas between them.") from None


_ROWS = (
    _module,
    same("actor_model_name_or_path", str, "model"),
    _reward,
    same("reward_critic_model_name_or_path", str, "train.ppo.critic"),
    same("trust_remote_code", bool, "trust_remote_code"),
    same("seed", 42, "seed"),
    _training_data,
    same("train_size", int, "data.limit"),
    _validation_data,
    _ptx,
    _lengths,
    same("epochs", 3, "train.epochs"),
    _batches,
    same("update_iters", 1, "train.passes"),
    same("temperature", 1.0, "train.temperature"),
    same("top_p", 1.0, "train.top_p"),
    _rates,
    _betas,
    choice(
        "actor_lr_scheduler_type",
        "cosine",
        "train.schedule.kind",
        {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"},
    ),
    same("actor_lr_warmup_ratio", 0.03, "train.schedule.warmup_share"),
    _clip,
    same("kl_coeff", 0.02, "train.ppo.kl_weight"),
    same("clip_range_score", 50.0, "train.ppo.reward_clip"),
    same("clip_range_value", 5.0, "train.ppo.value_clip"),
    same("gamma", 1.0, "train.ppo.gamma"),
    same("gae_lambda", 0.95, "train.ppo.gae_lambda"),
    _frozen_tower,
    _lora,
    same("actor_gradient_checkpointing", bool, "train.gradient_checkpointing"),
    _save_interval,
    _validation_interval,
    trackers("log_type"),
    _dtype,
    _deepspeed,
    *LAUNCHER_ROWS,
    implied(
        "one round, with `filter.policy: none`, `train.group_size: 1` and `train.top_k: 50`",
        {"rounds": 1, "filter.policy": "none", "train.group_size": 1, "train.top_k": 50},
    ),
    unsupported(
        {"critic_lr_scheduler_type": "constant", "critic_weight_decay": 0.0, "critic_gradient_checkpointing": True},
        "The critic has a constant rate, and otherwise trains as the actor does",
    ),
    unsupported(
        {"freeze_mm_proj": False, "freeze_language_model": False},
        "The projector and the language model are always trained",
    ),
    unsupported(
        {"normalize_reward": False, "repetition_penalty": 1.0, "fp16": False, "lora_dropout": 0.0, "use_bnb": False}
        | {"special_tokens": None, "eval_size": None, "*_optional_args": None},
        "filterloop has no such setting",
    ),
    needless(
        "train_template eval_template ptx_template",
        "The columns are recognised. If `filterloop check` finds none, set `data.columns`",
    ),
    needless("critic_lr_warmup_ratio", "A constant schedule has no warm-up"),
    needless("output_dir cache_dir log_project log_run_name save_total_limit save_full_model", IN_THE_STORE),
    needless("ddp_timeout", "A process waits for the others until `recovery.stall_minutes` ends the job"),
    needless("per_device_eval_batch_size", "The engine batches by itself"),
)

ALIGN_ANYTHING = System(
    name="align-anything",
    title="align-anything",
    syntax="argparse",
    rows=_ROWS,
    required={
        "model": "--actor_model_name_or_path",
        "data.train": "--train_datasets",
        "reward": "--reward_model_name_or_path",
    },
    curriculum=f"{NO_CURRICULUM} It learns more from a `train.group_size` above 1.",
    # A flag may also be named with its block, as in --train_cfgs:epochs.
    canonical=lambda name: name.rpartition(":")[2],
)
