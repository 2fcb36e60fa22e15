"""The setting that an unknown key probably means: a misspelling, an abbreviation, or TRL's or verl's name for it."""

from typing import Any

from filterloop.config.fields import FIELDS, flatten, general, section_of
from filterloop.config.schema import Config
from filterloop.errors import did_you_mean

# A dotted name matches the end of a key, for a last part that means nothing by itself.
_OTHER_NAMES = {
    "model": "model_name_or_path model_name model_path base_model model.path",
    "revision": "model_revision",
    "rounds": "num_rounds n_rounds",
    "reward": "reward_funcs reward_func reward_fn custom_reward_function reward_model_name_or_path",
    "environment": "environment_factory",
    "max_turns": "max_tool_calling_iterations max_assistant_turns",
    "report_to": "logger",
    "data.train": "dataset dataset_name train_dataset train_file train_files",
    "data.validation": "val valid dev eval_dataset val_file val_files test_split_size",
    "data.limit": "train_max_samples",
    "data.columns": "prompt_key image_key video_key",
    "prompt.system": "system_prompt",
    "prompt.chat_template": "custom_chat_template",
    "prompt.chat_template_args": "chat_template_kwargs apply_chat_template_kwargs",
    "prompt.max_tokens": "max_prompt_length max_prompt_len max_prompt_tokens",
    "prompt.max_completion_tokens": "max_completion_length max_response_length response_length max_new_tokens",
    "baseline.enabled": "eval_on_start val_before_train",
    "train.learning_rate": "lr actor_lr",
    "train.epochs": "num_train_epochs total_epochs num_epochs n_epochs",
    "train.steps": "max_steps total_training_steps num_steps n_steps",
    "train.prompts_per_step": "bs bsz train.batch_size train_batch_size per_device_train_batch_size "
    "generation_batch_size",
    "train.prompts_per_update": "ppo_mini_batch_size mini_batch_size gradient_accumulation_steps grad_accum",
    "train.micro_batch_tokens": "micro_batch_size ppo_micro_batch_size_per_gpu ppo_max_token_len_per_gpu",
    "train.passes": "num_iterations ppo_epochs",
    "train.group_size": "num_generations num_rollouts rollout.n train.n train.rollouts",
    "train.eval_steps": "test_freq",
    "train.order": "shuffle shuffle_dataset",
    "train.betas": "adam_beta1 adam_beta2",
    "train.weight_decay": "wd",
    "train.max_grad_norm": "grad_clip clip_grad",
    "train.schedule.kind": "lr_scheduler_type lr_scheduler warmup_style",
    "train.schedule.warmup_steps": "warmup lr_warmup_steps",
    "train.schedule.warmup_share": "warmup_ratio lr_warmup_steps_ratio",
    "train.loss.kind": "loss_mode importance_sampling_level",
    "train.loss.average": "loss_type loss_agg_mode",
    "train.loss.advantage": "adv_estimator",
    "train.loss.scale_advantages": "scale_rewards norm_adv_by_std_in_grpo",
    "train.loss.kl_weight": "beta kl_coef kl_coeff kl_loss_coef use_kl_loss train.kl",
    "train.loss.kl": "kl_loss_type",
    "train.loss.clip_low": "epsilon epsilon_low clip_ratio clip_ratio_low cliprange",
    "train.loss.clip_high": "epsilon_high clip_ratio_high",
    "train.loss.dual_clip": "delta clip_ratio_c",
    "train.loss.entropy_weight": "entropy_coef entropy_coeff ent_coef",
    "train.loss.mask_truncated": "mask_truncated_completions",
    "train.ppo.critic_learning_rate": "critic_lr critic.optim.lr ppo.lr",
    "train.ppo.gae_lambda": "lam",
    "train.ppo.value_clip": "cliprange_value",
    "train.lora": "use_peft use_lora peft peft_config",
    "train.lora.rank": "r lora_r lora_rank",
    "train.lora.alpha": "lora_alpha",
    "train.lora.modules": "target_modules lora_target_modules",
    "train.freeze_vision": "freeze_vision_tower",
    "train.save_steps": "save_freq",
    "train.engine": "use_vllm vllm_mode rollout.name",
    "train.vllm_memory_share": "gpu_memory_utilization vllm_gpu_memory_utilization",
    "train.gradient_checkpointing": "enable_gradient_checkpointing",
    "select.rollouts": "num_generations_eval val_kwargs.n",
    "compute.dtype": "bf16 torch_dtype",
    "compute.processes": "num_processes nproc_per_node n_gpus_per_node num_gpus gpus",
    "compute.tensor_parallel": "tp tensor_model_parallel_size vllm_tensor_parallel_size",
}
_MOST_PAIRS = 4


def suggest(names: list[str], value: Any) -> str:
    """Return a sentence for the unknown key with these parts, which was given this value."""
    *parents, name = names
    section = section_of(FIELDS[general(".".join(parents)).removesuffix(".NAME")]) if parents else None
    siblings = (section or Config).model_fields
    if meant := _known_as(".".join(names)):
        own_name = meant.rpartition(".")[2]
        return f"Did you mean {own_name if own_name in siblings and parents else meant!r}?"
    # Only the first part of a key such as verl's actor_rollout_ref.actor.optim.lr is reported as unknown.
    inner = [key for key, _ in flatten(value, f"{name}.")] if isinstance(value, dict) else []
    pairs = [f"{key} is {meant!r}" for key in inner if (meant := _known_as(key))]
    if pairs and not parents and name in ("actor_rollout_ref", "algorithm", "critic", "trainer"):
        return f"Here {', '.join(pairs[:_MOST_PAIRS])}. `filterloop init --from verl` converts a whole command line."
    if elsewhere := [key for key in FIELDS if key.rpartition(".")[2] == name]:
        # These blocks repeat many of the loop's names.
        for block in ("align", "evaluate"):
            elsewhere = [key for key in elsewhere if key.startswith(f"{block}.") == (block in parents)] or elsewhere
        return f"Did you mean {' or '.join(map(repr, elsewhere))}?"
    if len(name) > 2 and len(spelt_out := [sibling for sibling in siblings if sibling.startswith(name)]) == 1:
        return f"Did you mean {spelt_out[0]!r}?"
    return did_you_mean(name, siblings)


def _known_as(key: str) -> str | None:
    """Return the setting that others call so. The longest name that matches counts."""
    names = ((name, setting) for setting, others in _OTHER_NAMES.items() for name in others.split())
    matches = [(len(name), setting) for name, setting in names if f".{key.lower()}".endswith(f".{name}")]
    return max(matches)[1] if matches else None
