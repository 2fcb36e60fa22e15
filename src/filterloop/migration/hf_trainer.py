"""The rows for transformers' `TrainingArguments` and TRL's `ModelConfig`, which TRL and Time-R1 both take."""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from filterloop.migration.command_line import read_settings_file
from filterloop.migration.common import IN_THE_STORE, LAUNCHER_ROWS, OWN_KERNELS, deepspeed_settings, trackers
from filterloop.migration.table import Row, Settings, Values, choice, mapped, needless, same, unsupported

UpdatesPerStep = Callable[[Values], Fraction]
"""The Trainer counts optimizer updates, and filterloop counts batches of rollouts."""


def flags_in_file(given: Mapping[str, Any]) -> Settings:
    return read_settings_file(given["config"], "--config") if given.get("config") else {}


def length_settings(values: Values, updates_per_step: Fraction) -> Settings:
    if values["max_steps"] > 0:
        return {"train.steps": math.ceil(values["max_steps"] / updates_per_step)}
    if not (epochs := values["num_train_epochs"]).is_integer():
        values.refuse("num_train_epochs", "Epochs are whole, so it is rounded up. For a part of one, set train.steps")
    return {"train.epochs": math.ceil(epochs)}


def _schedule(updates_per_step: UpdatesPerStep) -> Row:
    @mapped({"warmup_steps": 0.0, "warmup_ratio": 0.0}, "`train.schedule.warmup_steps`, `train.schedule.warmup_share`")
    def row(values: Values) -> Settings:
        if (steps := values["warmup_steps"]) >= 1:
            return {"train.schedule.warmup_steps": math.ceil(steps / updates_per_step(values))}
        return {"train.schedule.warmup_share": steps or values["warmup_ratio"]}

    return row


def interval_steps(values: Values, flag: str, updates_per_step: Fraction, instead: str) -> int | None:
    """Convert an interval, which is a number of updates or, below 1, a share of the run."""
    updates: float = values[flag]
    if updates < 1 and (updates := updates * values["max_steps"]) <= 0:
        values.refuse(flag, f"A share of the run needs --max_steps. {instead}")
        return None
    return math.ceil(updates / updates_per_step)


def _saving(updates_per_step: UpdatesPerStep) -> Row:
    @mapped({"save_strategy": "steps", "save_steps": 500.0}, "`train.save_steps`")
    def row(values: Values) -> Settings:
        if not values.choose("save_strategy", {"epoch": False, "no": False, "steps": True}):
            return {}
        instead = "Each epoch is saved instead"
        return {"train.save_steps": interval_steps(values, "save_steps", updates_per_step(values), instead)}

    return row


@mapped({"seed": 42, "data_seed": int}, "`seed`. Of the two, `--seed` counts")
def _seed(values: Values) -> Settings:
    return {"seed": values["data_seed" if values.is_given("data_seed") and not values.is_given("seed") else "seed"]}


@mapped({"optim": str}, "nothing to set for `adamw_torch` and `adamw_torch_fused`; others are unsupported")
def _optimizer(values: Values) -> Settings:
    values.choose("optim", dict.fromkeys(("adamw_torch", "adamw_torch_fused", None)))
    return {}


@mapped({"adam_beta1": 0.9, "adam_beta2": 0.999}, "`train.betas`")
def _betas(values: Values) -> Settings:
    return {"train.betas": (values["adam_beta1"], values["adam_beta2"])}


@mapped({"bf16": bool, "dtype": str, "torch_dtype": str}, "`compute.dtype`. Trained weights are always float32")
def _dtype(values: Values) -> Settings:
    kinds = {"bfloat16": "bfloat16", "float32": None, "auto": None, None: None}
    is_half = [values.choose(flag, kinds) for flag in ("dtype", "torch_dtype")]
    if values["bf16"] or any(is_half):
        return {"compute.dtype": "bfloat16"}
    return {"compute.dtype": "float32"} if values["bf16"] is False else {}


@mapped({"use_peft": False, "lora_r": 16, "lora_alpha": 32.0, "lora_target_modules": list}, "`train.lora`")
def _lora(values: Values) -> Settings:
    if not values["use_peft"]:
        return {}
    if not (modules := values["lora_target_modules"]):
        values.note("LoRA adapts q_proj and v_proj, as PEFT does for most models. `all-linear` adapts every layer.")
    return {
        "train.lora.rank": values["lora_r"],
        "train.lora.alpha": values["lora_alpha"],
        "train.lora.modules": "all-linear" if modules == ["all-linear"] else modules or ["q_proj", "v_proj"],
    }


@mapped(
    {"deepspeed": str}, "`compute.deepspeed`; without the file, `compute.strategy` and `compute.offload` by its name"
)
def _deepspeed(values: Values) -> Settings:
    return deepspeed_settings(values, "deepspeed")


@mapped({"fsdp": None}, "`compute.strategy: fsdp2`, `compute.offload`")
def _fsdp(values: Values) -> Settings:
    if not values["fsdp"]:
        return {}
    return {"compute.strategy": "fsdp2", "compute.offload": "all" if "offload" in str(values["fsdp"]) else "none"}


def trainer_rows(updates_per_step: UpdatesPerStep) -> tuple[Row, ...]:
    schedules = {"linear": "linear", "cosine": "cosine", "constant": "constant", "constant_with_warmup": "constant"}
    return (
        Row("mapped", {"config": str}, "the file is read like the arguments, which override it"),
        same("model_name_or_path", str, "model"),
        same("model_revision", str, "revision"),
        same("trust_remote_code", False, "trust_remote_code"),
        _seed,
        same("num_generations", 8, "train.group_size"),
        same("learning_rate", 1e-6, "train.learning_rate"),
        _optimizer,
        _betas,
        same("weight_decay", 0.0, "train.weight_decay"),
        same("max_grad_norm", 1.0, "train.max_grad_norm"),
        choice("lr_scheduler_type", "linear", "train.schedule.kind", schedules),
        _schedule(updates_per_step),
        _lora,
        same("gradient_checkpointing", bool, "train.gradient_checkpointing"),
        _saving(updates_per_step),
        trackers("report_to"),
        _dtype,
        _deepspeed,
        _fsdp,
        *LAUNCHER_ROWS,
        unsupported(
            {"adam_epsilon": 1e-8, "optim_args": None, "lr_scheduler_kwargs": None},
            "The optimizer is AdamW with an epsilon of 1e-8, and a schedule falls to 0",
        ),
        unsupported({"fp16": False}, "Models compute in bfloat16 or float32"),
        unsupported(
            {"lora_dropout": 0.0, "use_rslora": False, "use_dora": False, "lora_modules_to_save": None}
            | {"lora_target_parameters": None, "load_in_4bit": False, "load_in_8bit": False, "*bnb_*": None},
            "LoRA is plain, without dropout or quantized weights",
        ),
        unsupported({"push_to_hub": False}, "Upload the folder that `filterloop export` writes"),
        unsupported("resume_from_checkpoint", "Name the checkpoint in `model`. `filterloop resume` goes on with a run"),
        unsupported(
            {"load_best_model_at_end": False, "metric_for_best_model": None},
            "`train.checkpoint: best` chooses among the saved checkpoints",
        ),
        needless("output_dir overwrite_output_dir run_name project save_only_model save_total_limit", IN_THE_STORE),
        needless("logging_* log_* disable_tqdm num_completions_to_print", "Every step and every rollout is logged"),
        needless("hub_*", "Nothing is uploaded. For downloads, export HF_TOKEN"),
        needless(
            "attn_implementation use_liger_* torch_compile* tf32 gradient_checkpointing_kwargs lora_task_type",
            OWN_KERNELS,
        ),
        needless(
            "dataloader_* remove_unused_columns per_device_eval_batch_size do_train do_eval ddp_* fsdp_config "
            "ds3_gather_for_generation torch_empty_cache_steps",
            "filterloop loads, batches and shards by itself",
        ),
    )
