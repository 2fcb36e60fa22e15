"""What runs on a Ray node. It imports little, because every task's process does so anew."""

import os

from prefect import flow, task
from prefect.cache_policies import NO_CACHE

from filterloop.launch.invocation import NO_DEVICES
from filterloop.launch.shares import Share
from filterloop.launch.supervisor import Supervisor


def supervise(share: str) -> int:
    # Ray's limit is for the task's own process, and would leave the workers one thread.
    os.environ.pop("OMP_NUM_THREADS", None)
    given = Share.model_validate_json(share)
    if given.device is None:  # a probe reserves nothing, and Ray may have hidden all devices for that
        for name in NO_DEVICES.keys() & {name for name, value in os.environ.items() if not value}:
            del os.environ[name]
    return Supervisor(given).run()


@task(name="worker", cache_policy=NO_CACHE, persist_result=False)
def worker_task(share: str) -> int:
    return supervise(share)


@flow(name="filter-loop", persist_result=False)
def stand_in_flow() -> None:
    """prefect-ray sends each task its flow and that flow's parameters, and ours hold what cannot be sent."""
