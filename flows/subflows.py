"""Subflows under Prefect's Retry and Resume."""

import time
from typing import Any

from prefect import Flow, Task
from prefect.context import FlowRunContext


def never_reuse_earlier_attempts(subflow: Flow[..., Any]) -> None:
    """Prefect matches a retry's subflows to the earlier ones by their count, and 3.7 then asks those for results that
    we do not store. Counting on from a fresh number gives each attempt its own, whose stages are found in our cache."""
    context = FlowRunContext.get()
    # Resume does not raise Prefect's count of attempts, so a deployment's run may be a later one at any count.
    if context and context.flow_run and (context.flow_run.deployment_id or context.flow_run.run_count > 1):
        context.task_run_dynamic_keys[Task(fn=subflow.fn).task_key] = time.time_ns()
