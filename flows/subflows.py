"""Subflows under Prefect's Retry."""

from typing import Any

from prefect import Flow, Task
from prefect.context import FlowRunContext

_CALLS_PER_ATTEMPT = 1_000_000


def never_reuse_earlier_attempts(subflow: Flow[..., Any]) -> None:
    """Prefect matches a retry's subflows to the earlier ones by their count, and 3.7 then asks those for results that
    we do not store. Counting on from a fresh number gives each attempt its own, whose stages are found in our cache."""
    context = FlowRunContext.get()
    if context and context.flow_run and context.flow_run.run_count > 1:
        context.task_run_dynamic_keys[Task(fn=subflow.fn).task_key] = context.flow_run.run_count * _CALLS_PER_ATTEMPT
