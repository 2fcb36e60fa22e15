"""A Prefect server for a benchmark alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filterloop.launch.servers.services import Address, prefect_environment, start_prefect
from filterloop.privacy import turn_off_usage_reports


@contextmanager
def own_prefect(folder: Path) -> Iterator[dict[str, str]]:
    """Gives the environment in which a run reports to it, and to none of the user's servers."""
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "PREFECT_"))]:
        del os.environ[name]
    turn_off_usage_reports()
    address = Address.free()
    with start_prefect(folder, address, folder / "server.log", with_ui=True) as server:
        server.wait_until_healthy(f"{address.url}/api")
        yield os.environ | prefect_environment(folder, f"{address.url}/api")
