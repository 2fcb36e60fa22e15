"""What every stage of one run can reach."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

from prefect import get_run_logger
from prefect.runtime import flow_run

from filterloop.config.loading import for_round, load_config
from filterloop.config.schema import Config
from filterloop.curriculum.feasibility import require_feasible
from filterloop.errors import FilterloopError
from filterloop.launch.local import LocalLauncher
from filterloop.launch.placement import Placer
from filterloop.records.summary import RunSummary
from filterloop.report.progress import Display
from filterloop.store.cache import StageCache
from filterloop.store.digests import Digests
from filterloop.store.home import Home
from filterloop.store.runs import RunRecord, run_name
from filterloop.store.tracking import Tracking


class Run:
    """Not a dataclass, because Prefect would walk through one and send its contents to the server."""

    def __init__(self, config: Config, home: Home, record: RunRecord) -> None:
        self.config = config
        self.round: int | None = None
        self.record = record
        self.display = Display(lambda message: get_run_logger().info("%s", message))
        self.digests = Digests(home.subfolder("digests"))
        self.launcher = LocalLauncher(home.subfolder("links"))
        self.placer = Placer(self.launcher)
        self.tracking = Tracking(home)
        self.cache = StageCache(home, self.tracking, self.digests, self.display.say)
        name = record.summary.run
        self.mlflow_run = self.tracking.start(f"loop {name}", config.model_dump(mode="json"), {"filterloop.run": name})

    def in_round(self, number: int) -> "Run":
        """The same run, with that round's settings."""
        view = copy.copy(self)
        view.config, view.round = for_round(self.config, number), number
        return view


@contextmanager
def open_run(config_name: str, overrides: Sequence[str]) -> Iterator[Run]:
    """Records how the run ends, in its summary and in MLflow."""
    home = Home.locate()
    summary = RunSummary(run=run_name(flow_run.id), config=config_name, started=datetime.now(UTC).isoformat())
    record = RunRecord(home, summary)
    run = None
    with record.alive():
        try:
            config = load_config(config_name, overrides)
            require_feasible(config)
            run = Run(config, home, record)
            record.update(mlflow_run=run.mlflow_run)
            run.placer.require_all_rounds(config)
            yield run
        except BaseException as error:
            record.update(state="failed", reason=_explain(error))
            raise
        finally:
            if run:
                run.launcher.close()
                run.tracking.end(run.mlflow_run, succeeded=record.summary.state != "failed")


def _explain(error: BaseException) -> str:
    if isinstance(error, FilterloopError):
        return str(error)
    return f"{type(error).__name__}: {error}" if isinstance(error, Exception) else "It was interrupted."
