"""The table of `trl grpo`, which takes `GRPOConfig`'s fields as flags, with the defaults of TRL 1.20."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

from filterloop.errors import BadInput
from filterloop.files import expand_home
from filterloop.migration.command_line import read_settings_file
from filterloop.migration.common import NO_CURRICULUM, dataset_sources, process_count, zero_settings
from filterloop.migration.hf_trainer import flags_in_file, interval_steps, length_settings, trainer_rows
from filterloop.migration.table import (
    Settings,
    System,
    Values,
    implied,
    mapped,
    needless,
    positive,
    same,
    unsupported,
)

_REWARDS: dict[str, dict[str, Any]] = {
    "accuracy_reward": {"name": "math"},
    "reasoning_accuracy_reward": {"name": "math"},
    "think_format_reward": {"name": "trl.rewards:think_format_reward", "shaping": True},
}
_OVERLONG = "get_soft_overlong_punishment"
_OVERLONG_LIMIT, _OVERLONG_TOKENS = 1280, 256
_AVERAGES = {
    "dapo": "token-mean",
    "grpo": "seq-mean-token-mean",
    "bnpo": "token-mean",
    "dr_grpo": "dr-grpo",
    "cispo": "token-mean",
}
_IMPORTANCE = {
    "sequence_mask": "sequence-mask",
    "sequence_truncate": "sequence-cap",
    "token_mask": "token-mask",
    "token_truncate": "token-cap",
}
_CISPO_CAP = 5.0
_ACCELERATE = ("config_file", "accelerate_config")


def _accelerate_file(name: str | None) -> dict[str, Any]:
    return read_settings_file(name, "accelerate's config") if name and expand_home(name).is_file() else {}


def _flags_in_files(given: Mapping[str, Any]) -> Settings:
    accelerate = _accelerate_file(given.get("config_file") or given.get("accelerate_config"))
    counts = {name: accelerate[name] for name in ("num_processes", "num_machines") if name in accelerate}
    return counts | flags_in_file(given)


def _completions(values: Values) -> tuple[int, int]:
    """Return the completions in one generation and in one optimizer update, over all processes."""
    micro_batch = values["per_device_train_batch_size"] * process_count(values, assumed=1)
    update = micro_batch * values["gradient_accumulation_steps"]
    generation = values["generation_batch_size"] or micro_batch * (values["steps_per_generation"] or 0)
    # Generations that are smaller than an update sample the same weights, so they are one batch.
    return max(generation, update), update


def _updates_per_step(values: Values) -> Fraction:
    generation, update = _completions(values)
    return Fraction(generation * values["num_iterations"], update)


@mapped(
    {"dataset_name": str, "dataset_config": str, "dataset_train_split": "train", "datasets": list}
    | {"dataset_test_split": "test", "eval_strategy": "no", "test_split_size": None},
    "`data.train`; with an `eval_strategy`, also `data.validation`",
)
def _data(values: Values) -> Settings:
    if mixture := values["datasets"]:
        sources = [source for entry in mixture for source in _mixed_in(values, entry)]
        return {"data.train": sources, "data.validation": values["test_split_size"]}
    if not (name := values["dataset_name"]):
        return {}
    splits = {"data.train": "dataset_train_split"}
    splits |= {"data.validation": "dataset_test_split"} if values["eval_strategy"] != "no" else {}
    return {
        key: dataset_sources(values, name, values["dataset_config"], values[flag], []) for key, flag in splits.items()
    }


@mapped(
    {"eval_steps": float, "logging_steps": 10.0},
    "with `--eval_strategy steps`: `train.eval_steps`, in batches of rollouts. As in TRL, `--logging_steps` stands in "
    "for a missing `--eval_steps`",
)
def _validation_interval(values: Values) -> Settings:
    if values["eval_strategy"] != "steps" or (values["datasets"] and not values["test_split_size"]):
        return {}
    flag, instead = "eval_steps" if values["eval_steps"] else "logging_steps", "Validation follows the round instead"
    return {"train.eval_steps": interval_steps(values, flag, _updates_per_step(values), instead)}


def _mixed_in(values: Values, entry: Any) -> list[str]:
    if not isinstance(entry, dict) or not isinstance(entry.get("path"), str):
        raise BadInput("datasets: each entry needs a path.")
    if entry.get("fraction") or entry.get("columns"):
        values.refuse("datasets", "Every row and column is read, whatever `fraction` and `columns` say")
    split, files = entry.get("split", "train"), entry.get("data_files") or []
    files = files.get(split, []) if isinstance(files, dict) else files
    subset = entry.get("data_dir") or entry.get("name")
    return dataset_sources(values, entry["path"], subset, split, [files] if isinstance(files, str) else files)


@mapped(
    {"reward_funcs": list, "reward_model_name_or_path": str, "reward_weights": list},
    "`reward`. Both accuracy rewards become `math`, and the overlong punishment `train.loss.overlong_tokens`",
)
def _reward(values: Values) -> Settings:
    parts = [{"model": model}] if (model := values["reward_model_name_or_path"]) else []
    parts += [_reward_part(str(name)) for name in values["reward_funcs"] or ()]
    if len(weights := values["reward_weights"] or [1] * len(parts)) != len(parts):
        raise BadInput(f"--reward_weights has {len(weights)} values, for {len(parts)} rewards.")
    settings: Settings = {"reward": []}
    for part, weight in zip(parts, weights, strict=True):
        if part.get("name") == _OVERLONG and values["max_completion_length"] == _OVERLONG_LIMIT:
            settings |= {"train.loss.overlong_tokens": _OVERLONG_TOKENS, "train.loss.overlong_weight": weight}
        elif part.get("name") == _OVERLONG:
            values.refuse("reward_funcs", f"{_OVERLONG} needs a limit of 1280. Set train.loss.overlong_tokens")
        elif part:
            settings["reward"].append(part if weight == 1 else part | {"weight": weight})
        else:
            values.refuse("reward_funcs", "A name that is not TRL's was left out. Name yours as file.py:function")
    return settings


def _reward_part(name: str) -> dict[str, Any]:
    if name in _REWARDS or name == _OVERLONG:
        return _REWARDS.get(name, {"name": name})
    if ":" in name:
        return {"name": name}
    return {"name": ":".join(name.rsplit(".", 1))} if "." in name else {}


@mapped({"num_train_epochs": 3.0, "max_steps": -1}, "`train.epochs`, or `train.steps` if the steps are given")
def _length(values: Values) -> Settings:
    return length_settings(values, _updates_per_step(values))


@mapped(
    {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    | {"generation_batch_size": int, "steps_per_generation": int},
    "`train.prompts_per_step` and `train.prompts_per_update`: the completions of all processes, in groups",
)
def _batches(values: Values) -> Settings:
    (generation, update), size = _completions(values), values["num_generations"]
    if generation % size:
        raise BadInput(
            f"A generation has {generation} completions, which is no multiple of --num_generations ({size}). If the "
            "script runs on several GPUs, add --num_processes N."
        )
    if update % size:
        values.refuse("per_device_train_batch_size", "An update takes whole groups, so it is rounded up to those")
    per_update = math.ceil(update / size) if update < generation else None
    return {"train.prompts_per_step": generation // size, "train.prompts_per_update": per_update}


@mapped({"shuffle_dataset": True}, "`train.order`")
def _order(values: Values) -> Settings:
    return {"train.order": "shuffled" if values["shuffle_dataset"] else "pool"}


@mapped(
    {"loss_type": "dapo", "importance_sampling_level": "token", "epsilon": 0.2, "epsilon_high": float},
    "`train.loss.kind`, `train.loss.average`, `train.loss.clip_low`, `train.loss.clip_high`, for "
    "`dapo`, `grpo`, `bnpo`, `dr_grpo` and `cispo`",
)
def _policy_loss(values: Values) -> Settings:
    average = {"train.loss.average": values.choose("loss_type", _AVERAGES)}
    kind = values.choose("importance_sampling_level", {"token": "ppo", "sequence": "gspo"})
    if values["loss_type"] == "cispo":
        if kind == "gspo":
            values.refuse("importance_sampling_level", "CISPO's ratio is always a token's")
        cap = values["epsilon_high"] or _CISPO_CAP
        return average | {"train.loss.kind": "cispo", "train.loss.clip_high": round(cap - 1, 12)}
    low, high = values["epsilon"], values["epsilon_high"]
    clips = {"train.loss.clip_low": low, "train.loss.clip_high": low if high is None else high}
    return average | {"train.loss.kind": kind} | clips


@mapped({"scale_rewards": None}, "`train.loss.scale_advantages`, for `group` and `none`")
def _scaling(values: Values) -> Settings:
    choices = {"group": True, "none": False, True: True, False: False, None: True}
    return {"train.loss.scale_advantages": values.choose("scale_rewards", choices)}


@mapped(
    {"beta": 0.0, "use_bias_correction_kl": True},
    "`train.loss.kl_weight`; `train.loss.kl` is `k3+` with the correction, and `k3-unclamped` without",
)
def _kl(values: Values) -> Settings:
    if not (weight := values["beta"]):
        return {"train.loss.kl_weight": 0}
    # The gradient of the ratio times k3 is k2's, as long as the ratio is 1.
    kind = "k3+" if values["use_bias_correction_kl"] else "k3-unclamped"
    return {"train.loss.kl_weight": weight, "train.loss.kl": kind}


@mapped(
    {"use_vllm": False, "vllm_mode": "colocate", "vllm_gpu_memory_utilization": float},
    "`train.engine: vllm`, `train.vllm_memory_share`. Without them, vLLM is used where it can run",
)
def _engine(values: Values) -> Settings:
    if not values["use_vllm"]:
        return {"train.engine": "transformers"} if values.is_given("use_vllm") else {}
    if values["vllm_mode"] != "colocate":
        values.refuse("vllm_mode", "vLLM shares the trainer's GPUs. For a server, set train.engine to vllm-server")
        return {"train.engine": "vllm"}
    return {"train.engine": "vllm", "train.vllm_memory_share": values["vllm_gpu_memory_utilization"]}


@mapped(
    {"vllm_importance_sampling_correction": True, "vllm_importance_sampling_mode": "sequence_mask"}
    | {"vllm_importance_sampling_clip_max": 3.0, "vllm_importance_sampling_cap": float},
    "with `--use_vllm`: `train.loss.importance`, `train.loss.importance_cap`",
)
def _importance(values: Values) -> Settings:
    if not values["use_vllm"]:
        return {}
    if not values["vllm_importance_sampling_correction"]:
        return {"train.loss.importance_cap": None}
    cap = values["vllm_importance_sampling_cap"] or values["vllm_importance_sampling_clip_max"]
    mode = values.choose("vllm_importance_sampling_mode", _IMPORTANCE)
    return {"train.loss.importance": mode, "train.loss.importance_cap": cap}


@mapped(dict.fromkeys(_ACCELERATE, str), "`compute.strategy`, `compute.offload`, and the number of processes")
def _accelerate(values: Values) -> Settings:
    if not (flag := next((flag for flag in _ACCELERATE if values[flag]), None)):
        return {}
    file, name = _accelerate_file(values[flag]), Path(values[flag]).name
    kind, zero = file.get("distributed_type"), file.get("deepspeed_config") or {}
    if kind == "FSDP" or (not file and "fsdp" in name):
        return {"compute.strategy": "fsdp2"}
    if isinstance(zero.get("zero_stage"), int):
        return zero_settings(zero["zero_stage"], offloads=zero.get("offload_optimizer_device", "none") != "none")
    if not file and (stage := re.search(r"zero([1-3])", name)):
        return zero_settings(int(stage[1]), offloads="offload" in name)
    if kind == "DEEPSPEED" or not (file or "_gpu" in name):
        values.refuse(flag, "Its strategy could not be read. Set compute.strategy or compute.deepspeed")
    return {}


_ROWS = (
    _data,
    _reward,
    same("max_prompt_length", int, "prompt.max_tokens"),
    same("max_completion_length", 512, "prompt.max_completion_tokens"),
    same("chat_template_kwargs", dict, "prompt.chat_template_args"),
    _length,
    _batches,
    same("num_iterations", 1, "train.passes"),
    _order,
    same("temperature", 1.0, "train.temperature"),
    same("top_p", 1.0, "train.top_p"),
    positive("top_k", 0, "train.top_k"),
    _policy_loss,
    same("delta", float, "train.loss.dual_clip"),
    _scaling,
    _kl,
    same("mask_truncated_completions", False, "train.loss.mask_truncated"),
    same("entropy_coef", 0.0, "train.loss.entropy_weight"),
    _engine,
    _importance,
    _validation_interval,
    same("eval_on_start", bool, "baseline.enabled"),
    same("num_generations_eval", int, "select.rollouts"),
    _accelerate,
    *trainer_rows(_updates_per_step),
    implied("one round, with `filter.policy: none`", {"rounds": 1, "filter.policy": "none"}),
    unsupported(
        {"min_p": 0.0, "repetition_penalty": 1.0, "generation_kwargs": None, "vllm_structured_outputs_regex": None},
        "Sampling has a temperature, top-p and top-k",
    ),
    unsupported(
        {"sync_ref_model": False, "ref_model_*": None},
        "The reference stays fixed within a round. With several `rounds`, each starts a new one",
    ),
    unsupported(
        {"top_entropy_quantile": 1.0, "use_adaptive_entropy": False, "entropy_*": None, "sapo_*": None, "vespo_*": None}
        | {"off_policy_mask_threshold": None, "vllm_importance_sampling_clip_min": None, "router_aux_loss_coef": 0.0}
        | {"multi_objective_aggregation": "sum_then_normalize"},
        "The built-in losses lack it. `train.loss.kind` and `train.loss.advantage` take functions of yours",
    ),
    unsupported("max_tool_calling_iterations", "Name the tools in `tools`, and limit the turns with `max_turns`"),
    unsupported({"model_init_kwargs": None, "cast_lm_head_to_fp32": False}, "A model is loaded as its files say"),
    unsupported("env", "Export the variables, or set `compute.env`"),
    needless("disable_dropout", "Dropout is always off"),
    needless(
        "vllm_server_* vllm_group_port vllm_model_impl vllm_enable_sleep_mode vllm_max_model_length "
        "vllm_tensor_parallel_size use_transformers_* transformers_continuous_batching_config cache_implementation "
        "pad_to_multiple_of",
        "filterloop starts and sizes the engine, with a whole copy on each GPU",
    ),
    needless("dataset_streaming streaming", "Intake reads the data once, as a stream"),
)

TRL = System(
    name="trl",
    title="TRL",
    syntax="argparse",
    rows=_ROWS,
    required={
        "model": "--model_name_or_path",
        "data.train": "--dataset_name",
        "reward": "--reward_funcs file.py:function",
    },
    curriculum=NO_CURRICULUM,
    from_file=_flags_in_files,
)
