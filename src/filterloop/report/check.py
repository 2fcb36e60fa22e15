"""What `check` prints: each stage's memory plan, and the whole run's needs as projected from a trial."""

from collections.abc import Iterator

from filterloop.config.loading import for_round
from filterloop.config.schema import Config
from filterloop.devices import ACCELERATORS
from filterloop.memory.cures import gib, part_title
from filterloop.memory.plan import PARTS, MemoryPlan
from filterloop.memory.vllm_budget import fixed_share
from filterloop.memory.workloads import GIB
from filterloop.records.checkpoints import TrialReport
from filterloop.records.stored import Record
from filterloop.report.plan import Plan
from filterloop.report.text import duration_text, size_text

# A resume point is the trained weights and Adam's two moments, and two points are kept.
_RESUME_COPIES = 2 * 3
_LABEL_WIDTH, _COLUMN_WIDTH = 16, 12


class Projection(Record):
    peak_memory_bytes: int
    truncated_share: float
    projected_hours: float
    projected_disk_bytes: int

    def describe(self) -> list[str]:
        return [
            f"Peak memory of a training process, at the longest lengths: {size_text(self.peak_memory_bytes)}.",
            f"Completions cut off at the length limit: {self.truncated_share:.0%}.",
            f"Projected time: {duration_text(3600 * self.projected_hours)}, if the filter drops nothing, "
            "and without the time to load and save models.",
            f"Projected disk: {size_text(self.projected_disk_bytes)} at the most, for weights and optimizer states.",
        ]


def project(config: Config, plan: Plan, trial: TrialReport) -> Projection:
    """Assume that inference generates rollouts as fast as training does."""
    copies = sum(
        saves * (3 if for_round(config, number).train.carry.optimizer else 1)
        for number, saves in enumerate(plan.checkpoints)
    )
    seconds = plan.rollouts.total * trial.generation_seconds + plan.rollouts.training * trial.update_seconds
    return Projection(
        peak_memory_bytes=trial.peak_memory_bytes,
        truncated_share=trial.truncated_share,
        projected_hours=seconds / 3600,
        projected_disk_bytes=(copies + _RESUME_COPIES) * trial.trained_bytes,
    )


def describe_plan(title: str, plan: MemoryPlan) -> Iterator[str]:
    work, device = plan.work, plan.work.hardware.device_bytes
    noun = "process" if work.on_cpu else ACCELERATORS[work.runtime.device].noun
    how = f" under {plan.strategy}" if plan.strategy else ""
    how += f" on {work.hardware.processes} {noun}{'es' if work.on_cpu else 's'}" if work.hardware.processes > 1 else ""
    yield f"{title}{how} needs {gib(plan.peak)} of each {noun}{f', which has {gib(device)}' if device else ''}:"
    yield _row("GiB", list(plan.phases))
    for part in PARTS:
        if any(sizes := [parts.get(part, 0) for parts in plan.phases.values()]):
            is_least = part == "vllm" and not (plan.vllm and fixed_share(work))
            yield _row("vLLM, at least" if is_least else part_title(part), list(map(_cell, sizes)))
    yield _row("total", [_cell(sum(parts.values())) for parts in plan.phases.values()])
    if plan.vllm and plan.fits:
        sequences = work.config.infer.vllm.get("max_num_seqs") or plan.vllm.max_num_seqs
        yield f"  vLLM gets {plan.vllm.share:g} of each {noun}, and runs up to {sequences} sequences at once."
    if plan.offloaded:
        yield f"  Offload keeps {gib(plan.offloaded)} in the host's memory."
    if plan.fits and not plan.has_room:
        yield "  Warning: that leaves little room. `filterloop check --trial` measures the real peak on that machine."


def _row(label: str, cells: list[str]) -> str:
    return f"  {label:<{_LABEL_WIDTH}}" + "".join(f"{cell:>{_COLUMN_WIDTH}}" for cell in cells)


def _cell(size: float) -> str:
    return f"{size / GIB:.1f}" if size else "-"
