"""Stock GRPOTrainer's steps, with each of the settings that its manual offers for speed."""

import tempfile
from functools import partial
from importlib.util import find_spec
from typing import Any

from datasets import Dataset
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from steps.clock import Clock, Figures
from steps.reward import alternating
from steps.work import LEARNING_RATE, Setting, Work

# Padding, which is the default on some GPUs, brings a mask and with it a slower attention kernel.
_UNPADDED = {"pad_to_multiple_of": None}
_HALF = _UNPADDED | {"model_init_kwargs": {"dtype": "bfloat16"}}
_LIGER = _UNPADDED | {"use_liger_kernel": True}
_STATIC = {"cache_implementation": "static"}


def _continuous(**config: object) -> dict[str, Any]:
    return {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": config}


VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "static-cache": _STATIC,
    "continuous-batching": _continuous(num_blocks=64, max_batch_tokens=512),
    "liger": _LIGER,
    "bf16-liger": _HALF | _LIGER,
    "bf16-static-cache": _HALF | _STATIC,
    "bf16-liger-continuous": _HALF | _LIGER | _continuous(use_cuda_graph=True, max_memory_percent=0.2),
}
_ON_A_CPU = ("default", "static-cache", "continuous-batching")


def applies(variant: str, work: Work, setting: Setting) -> bool:
    options = VARIANTS[variant].keys()
    if work.engine != "transformers" and options & (_STATIC | _continuous()).keys():
        return False
    if "use_liger_kernel" in options and not find_spec("liger_kernel"):
        return False
    return variant == "default" or setting.on_gpu != (variant in _ON_A_CPU)


def time_stock(work: Work, setting: Setting, variant: str) -> Figures:
    clock = Clock(setting.on_gpu)

    class Timed(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            batch = super()._generate_and_score_completions(inputs)
            clock.end("generation")
            assert batch["prompt_mask"].sum() == work.group * work.prompt
            clock.count(int(batch["completion_mask"].sum()))
            return batch

        def training_step(self, *arguments: Any) -> Any:
            loss = super().training_step(*arguments)
            clock.end("update")
            return loss

    class Steps(TrainerCallback):
        def on_step_begin(self, *arguments: Any, **options: Any) -> None:
            clock.start_step()

        def on_step_end(self, *arguments: Any, **options: Any) -> None:
            clock.end("optimizer")

    def given(prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        tokens = trainer.processing_class(prompts)["input_ids"]
        return {"prompt_ids": tokens, "completion_ids": work.completions(), "logprobs": None}

    with tempfile.TemporaryDirectory() as folder:
        trainer = Timed(
            str(setting.model),
            partial(alternating, seconds=setting.reward_seconds),
            GRPOConfig(folder, **_options(work, setting) | VARIANTS[variant]),
            Dataset.from_dict({"prompt": [work.prompt_text(step) for step in range(setting.steps + 1)]}),
            processing_class=AutoTokenizer.from_pretrained(setting.model),
            callbacks=[Steps()],
            rollout_func=None if work.engine else given,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return clock.figures()


def _options(work: Work, setting: Setting) -> dict[str, Any]:
    return {
        "model_init_kwargs": {"dtype": "float32"},
        "per_device_train_batch_size": work.group,
        "num_generations": work.group,
        "max_completion_length": work.completion,
        "max_steps": setting.steps + 1,
        "shuffle_dataset": False,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "use_cpu": not setting.on_gpu,
        "bf16": setting.is_half(work),
        "gradient_checkpointing": setting.on_gpu,
        "use_vllm": work.engine in ("vllm", "vllm-server"),
        "vllm_mode": "server" if setting.server else "colocate",
        "vllm_server_base_url": setting.server,
        # vLLM refuses the end token, which lies beyond the vocabulary.
        "generation_kwargs": {"stop_token_ids": [], "ignore_eos": True} if work.engine == "vllm" else None,
        "vllm_max_model_length": work.prompt + work.completion,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
