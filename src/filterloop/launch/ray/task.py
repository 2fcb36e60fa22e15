"""What runs on a Ray node. It imports little, because every task's process does so anew."""

import os

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.states import Completed, Failed

from filterloop.launch.processes import NO_DEVICES, describe_exit
from filterloop.launch.shares import ENDED, Share
from filterloop.launch.supervisor import Supervisor


def supervise(share: str) -> int:
    # Ray's limit is for the task's own process, and would leave the workers one thread.
    os.environ.pop("OMP_NUM_THREADS", None)
    given = Share.model_validate_json(share)
    if given.device is None:  # a probe reserves nothing, and Ray may have hidden all devices for that
        for name in NO_DEVICES.keys() & {name for name, value in os.environ.items() if not value}:
            del os.environ[name]
    return Supervisor(given).run()


# The annotation is text, because Ray pickles it, and a generic of pydantic's cannot be unpickled elsewhere.
@task(name="worker", cache_policy=NO_CACHE, persist_result=False)
def worker_task(share: str) -> "State[None] | None":
    """The returned state is only for Prefect's UI. The orchestrator reads the status from the job's folder."""
    if (status := supervise(share)) == ENDED:
        return Completed(name="Interrupted")
    return Failed(message=f"A worker {describe_exit(status)}.") if status else None


@flow(name="filter-loop", persist_result=False)
def stand_in_flow() -> None:
    """prefect-ray sends each task its flow and that flow's parameters, and ours hold what cannot be sent."""
