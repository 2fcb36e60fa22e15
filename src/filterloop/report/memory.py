"""Memory plans as `check` prints them."""

from collections.abc import Iterator

from filterloop.devices import ACCELERATORS
from filterloop.memory.cures import gib, part_title
from filterloop.memory.plan import PARTS, MemoryPlan
from filterloop.memory.vllm_budget import fixed_share
from filterloop.memory.workloads import GIB

_LABEL_WIDTH, _COLUMN_WIDTH = 16, 12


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
