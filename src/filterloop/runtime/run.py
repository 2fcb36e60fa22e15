"""What every stage of one run can reach."""

import copy
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filterloop.config.align_defaults import with_trained_model
from filterloop.config.loading import for_round, load_config, save_config
from filterloop.config.schema import Config
from filterloop.errors import FilterloopError, StopRequested
from filterloop.launch.placement import Placer
from filterloop.launch.protocol import Launcher
from filterloop.records.intake import Splits
from filterloop.report.progress import Display
from filterloop.runtime.executor import Executor, Unknown
from filterloop.runtime.request import Reruns
from filterloop.runtime.ui.logs import resume_advice, with_advice
from filterloop.store.cache import StageCache
from filterloop.store.digests import Digests
from filterloop.store.home import Home
from filterloop.store.reads import ReadChecker
from filterloop.store.runs import RunRecord

if TYPE_CHECKING:
    from filterloop.runtime.ui.artifacts import ArtifactWriter


class Run:
    """This is no dataclass, because Prefect would walk through one and send its contents to the server."""

    board: "ArtifactWriter"
    """Only a real run writes Prefect artifacts."""

    def __init__(
        self,
        config: Config,
        home: Home,
        record: RunRecord,
        executor: Executor,
        placer: Placer,
        reruns: Reruns,
        log: Callable[[str], None],
    ) -> None:
        self.executor = executor
        self.placer = placer
        self.waits_for: Unknown | None = None
        """A result that was not computed, and on which these settings depend."""
        self.config = config
        self.requested = config
        """The settings that the run began with. `config` may be one round's or one stage's view of them."""
        self.round: int | None = None
        self.home = home
        self.record = record
        self.reruns = reruns
        self.can_retry = False
        """Whether a deployment started the run, so that Prefect's Retry works."""
        self.display = Display(log)
        self.readmitted: dict[int, int] = {}
        """The samples that came back in each round, for the board. A fork lacks the rounds that it has inherited."""
        self.shard_loggers: dict[Path, logging.Logger | logging.LoggerAdapter[Any]] = {}
        """The loggers of the shards' tasks, by job folder."""
        self.digests = Digests(home)
        self.reads = ReadChecker(home, self.digests)
        self.data_files: dict[str, list[Path]] = {}
        """The files of each source. They are found once, so that a run downloads nothing twice."""
        self.pairs: Splits | None = None
        """The preference pairs of a run that aligns, once they have been taken in."""
        self._started = time.monotonic()
        self._mlflows_faults: set[str] = set()

    def open_store(self) -> None:
        """A check does without the store, and is spared the import of MLflow."""
        from filterloop.store.tracking.mlflow import Tracking

        self.tracking = Tracking(self.home)
        self.cache = StageCache(self.home, self.config.store, self.tracking, self.digests, self.display.say)

    @property
    def mlflow_run(self) -> str:
        assert self.record.summary.mlflow_run
        return self.record.summary.mlflow_run

    @property
    def launcher(self) -> Launcher:
        return self.placer.launchers.get(self.config.compute)

    def in_round(self, number: int) -> "Run":
        """Return the same run, with that round's settings."""
        view = copy.copy(self)
        view.config, view.round = for_round(self.config, number), number
        return view

    def with_pairs(self, pairs: Splits) -> "Run":
        """Return the same run, in which no later intake lets a held-out pair's prompt into training."""
        view = copy.copy(self)
        view.pairs, view.waits_for = pairs, pairs if isinstance(pairs, Unknown) else self.waits_for
        return view

    def with_reward_model(self, folder: Path) -> "Run":
        """Return the same run, with the reward model that it has trained in the config."""
        if isinstance(folder, Unknown):
            view = copy.copy(self)
            view.waits_for = folder
            return view
        return self.seeing(with_trained_model(self.config, folder))

    def seeing(self, config: Config) -> "Run":
        """Return the same run, with other settings for some of its stages."""
        view = copy.copy(self)
        view.config = config
        return view

    def amend(self, overrides: list[str]) -> None:
        """Change the settings of rounds to come. They are saved, so that `resume` repeats them."""
        self.config = load_config(str(self.record.files.config), overrides)
        save_config(self.config, self.record.files.config)
        self.record.update(overrides=[*self.record.summary.overrides, *overrides])

    @contextmanager
    def unless_mlflow_fails(self) -> Iterator[None]:
        """Keep an MLflow fault from failing the run. Use this only for figures that the summary holds too."""
        try:
            yield
        except FilterloopError as fault:
            if str(fault) not in self._mlflows_faults:
                self._mlflows_faults.add(str(fault))
                self.display.say(f"MLflow will lack some figures, which does not affect the run. {fault}")

    def failure(self, error: Exception) -> FilterloopError:
        """Return the error that ends the run, with how to go on."""
        return with_advice(error, resume_advice(self.record.summary, error, can_retry=self.can_retry))

    def stop_if_due(self) -> None:
        """Call this before and during long work. The time budget interrupts only rounds, so the test still runs."""
        self.digests.require_watched_files_unchanged()
        if self.record.files.stop_request.exists():
            raise StopRequested("It was asked to stop. `filterloop resume` goes on from here.")
        hours = self.config.max_hours
        if hours and self.round is not None and time.monotonic() - self._started >= 3600 * hours:
            raise StopRequested(
                f"The time budget is spent (max_hours: {hours:g}). `filterloop resume` goes on from here."
            )
