"""The memory plan against the peak of real training steps, on the hardware at hand: python benchmarks/memory.py

Each case takes two steps in a process of its own, with random weights and completions that run to their limit. On a CPU
the peak is the process's resident memory. On a GPU it is torch's tensors, and the plan's overhead is left out.
"""

import argparse
import json
import resource
import tempfile
import warnings
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from filterloop.config.loading import load_config
from filterloop.memory.plan import plan_memory
from filterloop.memory.workloads import GIB, Hardware, workload_of
from filterloop.models.shapes import read_shape
from filterloop.privacy import turn_off_usage_reports
from filterloop.records.checkpoints import Checkpoint, Critic
from filterloop.records.jobs import Runtime, TrialJob
from filterloop.records.samples import Sample
from filterloop.rewards.grader import Grader
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.stepper import StepRunner
from speed import apart
from steps.work import SHAPES, SMOL, WORKS, Work, write_model

_USUAL = {
    "cuda": (["qwen2.5-0.5b", "qwen2.5-1.5b"], "video"),
    "cpu": ([SMOL, "HuggingFaceTB/SmolLM2-360M-Instruct"], "short-answers"),
}
_TWO_PASSES = ("train.prompts_per_step=2",)
CASES = {
    "one pass": (),
    "two passes, KL": (*_TWO_PASSES, "train.loss.kl_weight=0.1"),
    "two passes, checkpointing": (*_TWO_PASSES, "train.gradient_checkpointing=true"),
    "LoRA": ("train.lora={}",),
    "PPO": ("train.algorithm=ppo",),
}


def write_random_model(name: str, device: str, folder: Path) -> None:
    """Only its config is downloaded."""
    if name in SHAPES:
        write_model(name, device, folder)
        return
    with tempfile.TemporaryDirectory() as weights:
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.bfloat16).save_pretrained(
            weights
        )
        write_model(weights, "cpu", folder)


def measure(model: Path, work: Work, settings: tuple[str, ...]) -> dict[str, float]:
    on_gpu = torch.cuda.is_available()
    job = _job(model, work, settings, on_gpu)
    with Grader(job.config.reward, job.config.grading) as grader:
        stepper = StepRunner(job, Ranks(job.runtime, job.output), grader)
        count = job.config.train.prompts_per_step
        # Adam's state exists from the second step.
        for step in range(2):
            samples = [Sample(str(n), work.prompt_text(n)) for n in range(step * count, (step + 1) * count)]
            stepper.learn(stepper.sample(stepper.requests(samples, step), step), job.config.train.learning_rate)
    peak = torch.cuda.max_memory_allocated() if on_gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    plan = plan_memory(workload_of(job, Hardware(), read_shape))
    planned = plan.peak - (plan.phases["update"]["overhead"] if on_gpu else 0)
    figures = {"planned_gib": planned / GIB, "peak_gib": peak / GIB, "plan_over_peak": planned / peak}
    return figures | ({"reserved_gib": torch.cuda.max_memory_reserved() / GIB} if on_gpu else {})


def _job(model: Path, work: Work, settings: tuple[str, ...], on_gpu: bool) -> TrialJob:
    common = [
        f"reward={Path(__file__).parent / 'steps' / 'reward.py'}:alternating",
        f"prompt.max_completion_tokens={work.completion}",
        f"train={{group_size: {work.group}, prompts_per_step: 1, learning_rate: 1e-6}}",
        f"train.micro_batch_tokens={work.prompt + work.group * work.completion}",
    ]
    device, dtype = ("cuda", "bfloat16") if on_gpu else ("cpu", "float32")
    return TrialJob(
        config=load_config("smoke", [*common, *settings]),
        runtime=Runtime(device=device, dtype=dtype, engine="transformers"),
        checkpoint=Checkpoint(model=model, critic=Critic(model=model, is_language_model=True)),
        checkpoint_digest="",
        reference=Checkpoint(model=model),
        tokenizer=model,
        longest_prompt_tokens=work.prompt,
        round=0,
        **dict.fromkeys(("samples", "pool", "output"), model / "unused"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", help="names or folders of text models, or shapes such as qwen2.5-3b")
    parser.add_argument("--work", choices=WORKS)
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    turn_off_usage_reports()
    warnings.simplefilter("ignore")
    device = "cuda" if apart(torch.cuda.is_available) else "cpu"
    models, work = options.model or _USUAL[device][0], WORKS[options.work or _USUAL[device][1]]
    results = []
    for name in models:
        with tempfile.TemporaryDirectory() as folder:
            apart(write_random_model, name, device, Path(folder))
            for case in options.case:
                figures = apart(measure, Path(folder), work, CASES[case])
                results.append({"model": name, "case": case, **figures})
                if not options.json:
                    print(f"{name}, {case}:", ", ".join(f"{key} {value:.2f}" for key, value in figures.items()))
    if options.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
