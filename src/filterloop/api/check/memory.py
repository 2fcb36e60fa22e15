"""`filterloop check`, for the memory plans."""

import sys
from collections.abc import Iterable
from typing import Any

import psutil

from filterloop.errors import BadInput
from filterloop.launch.placement import Placer
from filterloop.memory.cures import gib
from filterloop.memory.plan import MemoryPlan
from filterloop.report.check import describe_plan
from filterloop.runtime.preflight import Findings, Upcoming, examine

_ANOTHER_MACHINE = "`--gpus 8x80` plans for a machine with eight 80 GB GPUs."


def check_memory(stages: Iterable[Upcoming], placer: Placer) -> tuple[list[str], list[dict[str, Any]]]:
    """What to say, and the same for --json. Before a refusal, the plans go to standard error."""
    findings = examine(stages, placer, all_plans=True)
    lines = _describe(findings)
    try:
        findings.require_all_to_fit()
    except BadInput:
        print("\n".join([*lines, ""]), file=sys.stderr)
        raise
    return lines, [{"title": title, **plan.as_json()} for title, plan in findings.plans]


def _describe(findings: Findings) -> list[str]:
    plans = [plan for _, plan in findings.plans]
    lines = [line for title, plan in findings.plans for line in ("", *describe_plan(title, plan))] + findings.notes
    if any(not plan.work.on_cpu and not plan.work.hardware.device_bytes for plan in plans):
        lines.append(
            f"The devices' size is not known here, so each worker chooses its own strategy. {_ANOTHER_MACHINE}"
        )
    if (needed := max(map(_of_this_host, plans), default=0)) > (present := psutil.virtual_memory().total):
        lines.append(f"Warning: that is {gib(needed)}, and this machine has {gib(present)}. {_ANOTHER_MACHINE}")
    return lines


def _of_this_host(plan: MemoryPlan) -> float:
    is_here = plan.work.on_cpu and plan.work.config.compute.launcher == "local"
    return plan.peak * plan.work.hardware.processes if is_here else 0
