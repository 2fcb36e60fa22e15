"""The table of verl's `main_ppo`, with the defaults of verl 0.8. Its names leave out `actor_rollout_ref.`."""

import math
from collections.abc import Mapping
from typing import Any

from filterloop.config.fields import flatten
from filterloop.files import expand_home
from filterloop.migration.command_line import read_settings_file
from filterloop.migration.common import IN_THE_STORE, NO_CURRICULUM, OWN_KERNELS, note_several_nodes, trackers
from filterloop.migration.table import (
    Settings,
    System,
    Values,
    choice,
    implied,
    mapped,
    needless,
    positive,
    same,
    unsupported,
)

_MATH_SOURCES = [
    *("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500"),
    *("math", "math_dapo", "math_dapo_reasoning", "aime", "aime24", "aime25", "aime2024", "aime2025"),
]
_KL = {"low_var_kl": "k3", "kl": "k1", "mse": "k2", "low_var_kl+": "k3+", "kl+": "k1+"}
_AVERAGES = ("token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm")
_OVERLONG = "reward_model.reward_kwargs.overlong_buffer_cfg"
_CORRECTION = "algorithm.rollout_correction"
_VLLM_ARGUMENTS = ("enforce_eager", "max_num_batched_tokens", "max_num_seqs", "enable_chunked_prefill")
_LATER_NAMES = {
    "reward.custom_reward_function.": "custom_reward_function.",
    "reward.reward_manager.name": "reward_model.reward_manager",
    "reward_manager.name": "reward_model.reward_manager",
    "reward.reward_model.model_path": "reward_model.model.path",
    "reward.reward_model.": "reward_model.",
    "reward.": "reward_model.",
}
"""verl has moved its rewards' flags under `reward`. The first start that fits a name is replaced."""


def _canonical(name: str) -> str:
    for later, earlier in _LATER_NAMES.items():
        if name.startswith(later):
            return earlier + name.removeprefix(later)
    return name.removeprefix("actor_rollout_ref.")


def _is_ppo(values: Values) -> bool:
    return bool(values["algorithm.adv_estimator"] == "gae")


def _config_file(given: Mapping[str, Any]) -> str | None:
    name = str(given.get("config_name") or "ppo_trainer").removesuffix(".yaml")
    file = f"{given.get('config_path')}/{name}.yaml"
    return file if expand_home(file).is_file() else None


def _flags_in_file(given: Mapping[str, Any]) -> Settings:
    settings = read_settings_file(file, "--config-name") if (file := _config_file(given)) else {}
    settings.pop("hydra", None)
    if settings.get("defaults") in (["ppo_trainer"], ["ppo_trainer", "_self_"]):
        del settings["defaults"]
    return dict(flatten(settings))


@mapped(
    {"module": "verl.trainer.main_ppo", "config_path": str, "config_name": "ppo_trainer"},
    "a config file of yours is read like the arguments. Another module or base config is unsupported",
)
def _entry_point(values: Values) -> Settings:
    if values["module"] != "verl.trainer.main_ppo":
        values.refuse("module", "The defaults and the meaning of the arguments are taken to be main_ppo's")
    is_stock = values["config_name"].removesuffix(".yaml") == "ppo_trainer"
    if not is_stock and not _config_file({flag: values[flag] for flag in ("config_path", "config_name")}):
        values.refuse("config_name", "Its file is not in --config-path, so the defaults are those of ppo_trainer")
    return {}


@mapped(
    {"data.prompt_key": "prompt", "data.image_key": "images", "data.video_key": "videos"}
    | {"data.reward_fn_key": "data_source"},
    "`data.columns`, for other names than these",
)
def _columns(values: Values) -> Settings:
    flags = zip(("prompt", "image", "video", "source"), _columns.flags.items(), strict=True)
    columns = {role: values[flag] for role, (flag, usual) in flags if values[flag] != usual}
    return {"data.columns": columns} if columns else {}


@mapped(
    {"data.max_prompt_length": 512, "data.filter_overlong_prompts": False, "data.truncation": "error"},
    "`prompt.max_tokens`; without the filter, also `prompt.truncation`",
)
def _long_prompts(values: Values) -> Settings:
    truncation = None if values["data.filter_overlong_prompts"] else values["data.truncation"]
    return {"prompt.max_tokens": values["data.max_prompt_length"], "prompt.truncation": truncation}


@mapped({"data.apply_chat_template_kwargs.*": None}, "`prompt.chat_template_args`")
def _template_arguments(values: Values) -> Settings:
    return {"prompt.chat_template_args": values.under("data.apply_chat_template_kwargs")}


@mapped({"data.shuffle": True}, "`train.order`")
def _order(values: Values) -> Settings:
    return {"train.order": "shuffled" if values["data.shuffle"] else "pool"}


@mapped(
    {"custom_reward_function.path": str, "custom_reward_function.name": "compute_score"}
    | {"custom_reward_function.reward_kwargs.*": None, "reward_model.enable": False, "reward_model.model.path": str},
    "`reward`. Without them, a row's `data_source` chooses among `geo3k`, `gsm8k` and `math`",
)
def _reward(values: Values) -> Settings:
    if path := values["custom_reward_function.path"]:
        if values["reward_model.enable"]:
            values.refuse("reward_model.enable", "Only the function is used. To add a model, list both under reward")
        name = f"{path.removeprefix('pkg://').removeprefix('file://')}:{values['custom_reward_function.name']}"
        options = values.under("custom_reward_function.reward_kwargs")
        values.note("If your reward leaves 0 to 1, add its range under reward, as in `range: [-1, 1]`.")
        return {"reward": [{"name": name, **({"options": options} if options else {})}]}
    if values["reward_model.enable"]:
        return {"reward": [{"model": model}] if (model := values["reward_model.model.path"]) else []}
    return {
        "reward": [
            {"name": "geo3k", "sources": ["hiyouga/geometry3k"], "options": {"mode": "verl"}},
            {"name": "gsm8k", "sources": ["openai/gsm8k"], "options": {"mode": "verl"}},
            {"name": "math", "sources": _MATH_SOURCES},
        ]
    }


@mapped(
    {"reward_model.reward_manager": "naive", f"{_OVERLONG}.enable": False}
    | {f"{_OVERLONG}.len": 0, f"{_OVERLONG}.penalty_factor": 1.0},
    "`train.loss.overlong_tokens`, `train.loss.overlong_weight`, under the manager `dapo`",
)
def _overlong(values: Values) -> Settings:
    managers = {"naive": False, "prime": False, "batch": False, "dapo": True}
    is_dapo = values.choose("reward_model.reward_manager", managers)
    if not (is_dapo and values[f"{_OVERLONG}.enable"]):
        return {}
    tokens, weight = values[f"{_OVERLONG}.len"], values[f"{_OVERLONG}.penalty_factor"]
    return {"train.loss.overlong_tokens": tokens, "train.loss.overlong_weight": weight}


@mapped(
    {"trainer.total_training_steps": int, "trainer.total_epochs": 30},
    "`train.steps` if the steps are given, and otherwise `train.epochs`",
)
def _length(values: Values) -> Settings:
    epochs = values["trainer.total_epochs"]
    if not (steps := values["trainer.total_training_steps"]):
        return {"train.epochs": epochs}
    rows = math.ceil(steps / epochs) * values["data.train_batch_size"]
    values.note(f"With fewer than {rows} samples, verl's {epochs} epochs would end before these {steps} steps do.")
    return {"train.steps": steps}


@mapped(
    {"algorithm.adv_estimator": "gae", "algorithm.norm_adv_by_std_in_grpo": True},
    "`gae` is `train.algorithm: ppo`; `grpo` and `rloo` are `train.loss.advantage`, with `train.loss.scale_advantages`",
)
def _algorithm(values: Values) -> Settings:
    if _is_ppo(values):
        values.note("verl whitens GAE's advantages, and filterloop does not. The learning rate may need tuning.")
        return {"train.algorithm": "ppo"}
    return {
        "train.algorithm": "grpo",
        "train.loss.advantage": values.choose("algorithm.adv_estimator", {"grpo": "grpo", "rloo": "rloo", "gae": None}),
        "train.loss.scale_advantages": values["algorithm.norm_adv_by_std_in_grpo"],
        "train.loss.advantage_epsilon": 1e-6,
    }


@mapped(
    {"actor.optim.lr_scheduler_type": "constant", "actor.optim.warmup_style": str}
    | {"actor.optim.lr_warmup_steps": -1, "actor.optim.lr_warmup_steps_ratio": 0.0},
    "`train.schedule`",
)
def _schedule(values: Values) -> Settings:
    flag = "actor.optim.warmup_style" if values["actor.optim.warmup_style"] else "actor.optim.lr_scheduler_type"
    kind = {"train.schedule.kind": values.choose(flag, {"constant": "constant", "cosine": "cosine"})}
    if (steps := values["actor.optim.lr_warmup_steps"]) >= 0:
        return kind | {"train.schedule.warmup_steps": steps}
    return kind | {"train.schedule.warmup_share": values["actor.optim.lr_warmup_steps_ratio"]}


@mapped({"actor.grad_clip": 1.0, "actor.optim.clip_grad": float}, "`train.max_grad_norm`")
def _gradient_norm(values: Values) -> Settings:
    flag = "actor.optim.clip_grad" if values.is_given("actor.optim.clip_grad") else "actor.grad_clip"
    return {"train.max_grad_norm": values[flag]}


@mapped(
    {"actor.policy_loss.loss_mode": "vanilla", "actor.loss_agg_mode": "token-mean", "actor.clip_ratio_c": 3.0},
    "`train.loss.kind` for `vanilla`, `gspo` and `cispo`; `train.loss.average`; `train.loss.dual_clip`",
)
def _policy_loss(values: Values) -> Settings:
    kind = values.choose("actor.policy_loss.loss_mode", {"vanilla": "ppo", "gspo": "gspo", "cispo": "cispo"})
    if kind == "gspo":
        # verl's GSPO averages by sequence, whatever loss_agg_mode says.
        return {"train.loss.kind": kind, "train.loss.average": "seq-mean-token-mean"}
    block = "ppo" if _is_ppo(values) else "loss"
    return {
        "train.loss.kind": kind,
        f"train.{block}.average": values.choose("actor.loss_agg_mode", {name: name for name in _AVERAGES}),
        "train.loss.dual_clip": values["actor.clip_ratio_c"] if kind == "ppo" else None,
    }


@mapped({"actor.clip_ratio_low": 0.2}, "`train.loss.clip_low`. CISPO has no lower clip here")
def _lower_clip(values: Values) -> Settings:
    if values["actor.policy_loss.loss_mode"] != "cispo":
        return {"train.loss.clip_low": values["actor.clip_ratio_low"]}
    if values["actor.clip_ratio_low"] < 1:
        values.refuse("actor.clip_ratio_low", "CISPO's weight is capped only from above")
    return {}


@mapped(
    {"actor.use_kl_loss": False, "actor.kl_loss_coef": 0.001, "actor.kl_loss_type": "low_var_kl"},
    "`train.loss.kl_weight`, `train.loss.kl`. Unsupported with `gae`",
)
def _kl_loss(values: Values) -> Settings:
    if not values["actor.use_kl_loss"]:
        return {}
    if _is_ppo(values):
        values.refuse("actor.use_kl_loss", "PPO has its KL term in the reward. Set train.ppo.kl_weight")
        return {}
    kinds = _KL | {name: name for name in ("k1", "k2", "k3", "abs", "k1+", "k3+")}
    return {
        "train.loss.kl_weight": values["actor.kl_loss_coef"],
        "train.loss.kl": values.choose("actor.kl_loss_type", kinds),
    }


@mapped(
    {"algorithm.use_kl_in_reward": False, "algorithm.kl_ctrl.kl_coef": 0.001}
    | {"algorithm.kl_ctrl.type": "fixed", "algorithm.kl_penalty": "kl"},
    "`train.ppo.kl_weight`, for `gae` with a fixed weight and the penalty `kl`",
)
def _kl_in_reward(values: Values) -> Settings:
    if not values["algorithm.use_kl_in_reward"]:
        return {"train.ppo.kl_weight": 0} if _is_ppo(values) else {}
    if not _is_ppo(values):
        values.refuse("algorithm.use_kl_in_reward", "GRPO has its KL term in the loss. Set train.loss.kl_weight")
        return {}
    values.choose("algorithm.kl_ctrl.type", {"fixed": None})
    values.choose("algorithm.kl_penalty", {"kl": None, "k1": None})
    return {"train.ppo.kl_weight": values["algorithm.kl_ctrl.kl_coef"]}


@mapped(
    {"critic.model.path": str, "critic.optim.lr": 1e-5, "critic.cliprange_value": 0.5}
    | {"algorithm.gamma": 1.0, "algorithm.lam": 1.0},
    "with `gae`: `train.ppo.critic`, `train.ppo.critic_learning_rate`, `train.ppo.value_clip`, `train.ppo.gamma`, "
    "`train.ppo.gae_lambda`",
)
def _critic(values: Values) -> Settings:
    if not _is_ppo(values):
        return {}
    is_own = values["critic.model.path"] not in (None, values["model.path"])
    if is_own:
        values.note("A critic of its own needs a trained head. For a new head, set train.ppo.critic to `policy`.")
    return {
        "train.ppo.critic": values["critic.model.path"] if is_own else "policy",
        "train.ppo.critic_learning_rate": values["critic.optim.lr"],
        "train.ppo.value_clip": values["critic.cliprange_value"],
        "train.ppo.gamma": values["algorithm.gamma"],
        "train.ppo.gae_lambda": values["algorithm.lam"],
    }


@mapped(
    {f"{_CORRECTION}.rollout_is": str, f"{_CORRECTION}.rollout_is_threshold": 2.0},
    "`train.loss.importance`, `train.loss.importance_cap`. Without them, the cap is null",
)
def _importance(values: Values) -> Settings:
    if not values[f"{_CORRECTION}.rollout_is"]:
        return {"train.loss.importance_cap": None}
    levels = {"token": "token-cap", "sequence": "sequence-cap"}
    return {
        "train.loss.importance": values.choose(f"{_CORRECTION}.rollout_is", levels),
        "train.loss.importance_cap": values[f"{_CORRECTION}.rollout_is_threshold"],
    }


@mapped({"model.lora_rank": 0, "model.lora_alpha": 16.0, "model.target_modules": None}, "`train.lora`")
def _lora(values: Values) -> Settings:
    if not (rank := values["model.lora_rank"]):
        return {}
    modules = values["model.target_modules"] or "all-linear"
    return {"train.lora.rank": rank, "train.lora.alpha": values["model.lora_alpha"], "train.lora.modules": modules}


@mapped(
    {f"rollout.{name}": None for name in (*_VLLM_ARGUMENTS, "engine_kwargs.vllm.*")},
    "`infer.vllm`, which training uses too",
)
def _vllm(values: Values) -> Settings:
    given = {name: values[f"rollout.{name}"] for name in _VLLM_ARGUMENTS if values.is_given(f"rollout.{name}")}
    arguments = given | values.under("rollout.engine_kwargs.vllm")
    # vLLM has replaced this argument, and refuses the old name.
    if arguments.pop("disable_mm_preprocessor_cache", False):
        arguments["mm_processor_cache_gb"] = 0
    return {"infer.vllm": arguments}


@mapped(
    {"rollout.val_kwargs.n": 1, "rollout.val_kwargs.do_sample": False, "rollout.val_kwargs.temperature": 0.0}
    | {"rollout.val_kwargs.top_p": 1.0, "rollout.val_kwargs.top_k": -1},
    "`select.rollouts`, `select.temperature`, `select.top_p`, `select.top_k`",
)
def _validation(values: Values) -> Settings:
    settings = {"select.rollouts": values["rollout.val_kwargs.n"]}
    if not values["rollout.val_kwargs.do_sample"]:
        return settings
    sampling = ("temperature", "top_p", "top_k")
    return settings | {f"select.{name}": max(0, values[f"rollout.val_kwargs.{name}"]) for name in sampling}


@mapped(
    {"actor.strategy": str, "actor.fsdp_config.param_offload": False, "actor.fsdp_config.optimizer_offload": False}
    | {"actor.fsdp_config.offload_policy": False},
    "`compute.strategy: fsdp2`, `compute.offload`. Without them, the strategy is the fastest that fits",
)
def _strategy(values: Values) -> Settings:
    values.choose("actor.strategy", {"fsdp2": None, "fsdp": None, None: None})
    offloads = [
        values[f"actor.fsdp_config.{name}"] for name in ("param_offload", "offload_policy", "optimizer_offload")
    ]
    if any(offloads):
        return {"compute.strategy": "fsdp2", "compute.offload": "all" if any(offloads[:2]) else "optimizer"}
    return {"compute.strategy": "fsdp2"} if values["actor.strategy"] else {}


@mapped(
    {"trainer.n_gpus_per_node": int, "trainer.nnodes": 1},
    "`compute.processes`. Several nodes need a [launcher](clusters.md)",
)
def _processes(values: Values) -> Settings:
    if (nodes := values["trainer.nnodes"]) > 1:
        note_several_nodes(values)
    each = values["trainer.n_gpus_per_node"] or (8 if nodes > 1 else None)
    return {"compute.processes": each * nodes} if each else {}


_ROWS = (
    _entry_point,
    same("model.path", str, "model"),
    same("model.trust_remote_code", False, "trust_remote_code"),
    same("model.custom_chat_template", str, "prompt.chat_template"),
    same("data.train_files", list, "data.train"),
    same("data.val_files", list, "data.validation"),
    _columns,
    positive("data.train_max_samples", -1, "data.limit"),
    positive("data.seed", int, "seed"),
    _long_prompts,
    same("data.max_response_length", 512, "prompt.max_completion_tokens"),
    _template_arguments,
    _reward,
    _algorithm,
    _length,
    same("data.train_batch_size", 1024, "train.prompts_per_step"),
    same("actor.ppo_mini_batch_size", 256, "train.prompts_per_update"),
    same("actor.ppo_epochs", 1, "train.passes"),
    _order,
    same("rollout.n", 1, "train.group_size"),
    same("rollout.temperature", 1.0, "train.temperature"),
    same("rollout.top_p", 1.0, "train.top_p"),
    positive("rollout.top_k", -1, "train.top_k"),
    same("actor.optim.lr", 1e-6, "train.learning_rate"),
    same("actor.optim.betas", list, "train.betas"),
    same("actor.optim.weight_decay", 0.01, "train.weight_decay"),
    _gradient_norm,
    _schedule,
    _policy_loss,
    _lower_clip,
    same("actor.clip_ratio_high", 0.2, "train.loss.clip_high"),
    same("actor.entropy_coeff", 0.0, "train.loss.entropy_weight"),
    _kl_loss,
    _kl_in_reward,
    _importance,
    _overlong,
    _critic,
    _lora,
    same("actor.freeze_vision_tower", False, "train.freeze_vision"),
    same("model.enable_gradient_checkpointing", bool, "train.gradient_checkpointing"),
    same("actor.ppo_max_token_len_per_gpu", int, "train.micro_batch_tokens"),
    choice("rollout.name", str, "train.engine", {"vllm": "vllm", "hf": "transformers"}),
    same("rollout.gpu_memory_utilization", float, "train.vllm_memory_share"),
    _vllm,
    _validation,
    same("trainer.val_before_train", True, "baseline.enabled"),
    positive("trainer.save_freq", -1, "train.save_steps"),
    positive("trainer.test_freq", -1, "train.eval_steps"),
    trackers("trainer.logger"),
    _strategy,
    _processes,
    implied("one round, with `filter.policy: none`", {"rounds": 1, "filter.policy": "none"}),
    unsupported("defaults", "Of a config file's `defaults`, only ppo_trainer is known"),
    unsupported("*.megatron.* model.lora.* actor.optim.override_optimizer_config.*", "There is no Megatron backend"),
    unsupported({"*.ulysses_sequence_parallel_size": 1}, "There is no sequence parallelism"),
    unsupported(
        {"trainer.critic_warmup": 0, "critic.optim.lr_warmup_steps_ratio": 0.0, "critic.optim.*": None}
        | {"critic.ppo_mini_batch_size": None, "critic.ppo_epochs": None, "critic.grad_clip": None},
        "The critic has a constant rate, and otherwise trains as the actor does",
    ),
    unsupported(
        {"rollout.multi_turn.enable": False, "rollout.multi_turn.*": None, "rollout.agent.*": None},
        "Write the tools as Python functions, and name them in `tools`",
    ),
    unsupported(
        {"algorithm.filter_groups.enable": False, "algorithm.filter_groups.*": None, "data.gen_batch_size": None}
        | {"data.sampler.*": None},
        "The curriculum takes their place. Set `filter.policy: adaptive`",
    ),
    unsupported("rollout.engine_kwargs.*", "The engines are vLLM and transformers"),
    unsupported("data.custom_cls.*", "Name a function from a row to a chat row in `data.format`"),
    unsupported("reward_model.sandbox_fusion.*", "The reward `code` has a sandbox of its own"),
    unsupported("trainer.resume_from_path model.lora_adapter_path", "Name the checkpoint or the adapter in `model`"),
    unsupported({"trainer.val_only": False}, "Use `filterloop evaluate`"),
    unsupported(
        {"rollout.ignore_eos": False, "rollout.do_sample": True, "actor.shuffle": False, "data.val_max_samples": -1}
        | {"actor.optim.optimizer": "AdamW", "actor.optim.min_lr_ratio": 0.0, "model.enable_activation_offload": False}
        | {"model.exclude_modules": None, "rollout.quantization": None, f"{_CORRECTION}.bypass_mode": False}
        | {f"{_CORRECTION}.*": None, "actor.policy_loss.*": None, "model.override_config.*": None},
        "filterloop has no such setting",
    ),
    needless("actor.clip_ratio", "verl reads clip_ratio_low and clip_ratio_high in its place"),
    needless(
        "*micro_batch_size* *use_dynamic_bsz *max_token_len_per_gpu *.use_remove_padding trainer.balance_batch "
        "data.val_batch_size",
        "Micro-batches are packed by tokens, up to `train.micro_batch_tokens`, and do not change the update",
    ),
    needless(
        "*.use_torch_compile *.use_fused_kernels model.use_liger model.fused_kernel_options.* "
        "*.entropy_from_logits_with_chunking *.entropy_checkpointing actor.use_prefix_grouper",
        OWN_KERNELS,
    ),
    needless(
        "*.fsdp_config.* critic.strategy ref.strategy critic.model.enable_gradient_checkpointing",
        "One strategy shards all models over all processes",
    ),
    needless(
        "rollout.tensor_model_parallel_size rollout.data_parallel_size rollout.expert_parallel_size",
        "Each GPU samples from a whole copy. For a model that is too large, set `compute.tensor_parallel` and train "
        "with a vLLM server",
    ),
    needless(
        "rollout.mode rollout.free_cache_engine rollout.load_format rollout.layered_summon rollout.max_model_len "
        "rollout.multi_stage_wake_up rollout.calculate_log_probs rollout.enable_prefix_caching "
        "rollout.disable_log_stats rollout.checkpoint_engine.* hybrid_engine",
        "filterloop starts vLLM, sizes it and sends it the weights",
    ),
    needless(
        "reward_model.rollout.* reward_model.num_workers reward_model.use_reward_loop "
        f"reward_model.launch_reward_fn_async reward_model.reward_kwargs.max_resp_len {_OVERLONG}.log",
        "Each worker grades its own rollouts",
    ),
    needless(
        "data.return_raw_chat data.return_multi_modal_inputs data.dataloader_num_workers data.trust_remote_code "
        "data.filter_overlong_prompts_workers *.use_shm",
        "Intake reads the data once, and the stages load what they need",
    ),
    needless(
        "trainer.project_name trainer.experiment_name trainer.default_local_dir trainer.default_hdfs_dir "
        "trainer.rollout_data_dir trainer.validation_data_dir trainer.log_val_generations *.checkpoint.*",
        IN_THE_STORE,
    ),
    needless("trainer.resume_mode trainer.max_*_ckpt_to_keep", "`filterloop resume` goes on, and `gc` frees disk"),
    needless(
        "trainer.device trainer.use_legacy_worker_impl nccl_timeout ray_kwargs.* ray_init.*",
        "filterloop finds the GPUs or NPUs, and starts its own workers",
    ),
    needless("*profiler.* rollout.trace.*", "They change no result, and each step's metrics have its times"),
)

VERL = System(
    name="verl",
    title="verl",
    syntax="hydra",
    rows=_ROWS,
    required={
        "model": "actor_rollout_ref.model.path",
        "data.train": "data.train_files",
        "reward": "reward_model.model.path",
    },
    curriculum=NO_CURRICULUM,
    canonical=_canonical,
    from_file=_flags_in_file,
)
