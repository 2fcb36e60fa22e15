"""The run that is reported on, and a list of what the report has to do without."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import pyarrow as pa
from pydantic import ValidationError

from filterloop.config.loading import for_round, load_config
from filterloop.config.schema import Config
from filterloop.errors import BadInput, explain
from filterloop.records.summary import RunSummary, StageSummary
from filterloop.store.home import Home
from filterloop.store.runs import RunFolder, all_runs

_STAGES_NAMED = 12


class Source:
    def __init__(self, home: Home, run: RunFolder) -> None:
        self.home = home
        self.run = run
        self.summary = run.summary()
        """Read once, so that all parts agree on a loop that goes on."""
        self.left_out: list[str] = []
        self._settings: dict[int | None, Config | None] = {}
        self._gone = [stage for stage in self._finished_stages() if not Path(str(stage.path)).is_dir()]
        if self._gone:
            titles = list(dict.fromkeys(stage.title for stage in self._gone))
            more = f" and {len(titles) - _STAGES_NAMED} more" * (len(titles) > _STAGES_NAMED)
            self.leave_out(
                f"These stages' outputs are gone, as after `filterloop gc`: {', '.join(titles[:_STAGES_NAMED])}{more}. "
                "The intervals, statuses, samples and completions that they held are missing."
            )

    @property
    def has_lost_stages(self) -> bool:
        return bool(self._gone)

    @cached_property
    def all_summaries(self) -> dict[str, RunSummary]:
        """Of every run in the store, the earliest first."""
        return {run.name: RunSummary.read(run.summary_file) for run in all_runs(self.home)}

    def leave_out(self, note: str) -> None:
        if note not in self.left_out:
            self.left_out.append(note)

    @contextmanager
    def unless_unreadable(self, what: str) -> Iterator[None]:
        try:
            yield
        except (BadInput, OSError, ValidationError, pa.ArrowInvalid) as error:
            self.leave_out(f"{what} cannot be read. {explain(error)}")

    def folder(self, number: int | None, name: str, subject: str | None = None) -> Path | None:
        """Of a stage that has finished and is still there."""
        wanted = (stage for stage in self._finished_stages() if stage.round == number and stage.name == name)
        stage = next((stage for stage in wanted if stage.subject == subject), None)
        return Path(str(stage.path)) if stage and stage not in self._gone else None

    def is_whole(self, number: int | None) -> bool:
        """Whether all that a round's histories are made of is still there."""
        needed = ("baseline", "train", "infer", "score", "filter")
        return not any(stage.round == number and stage.name in needed for stage in self._gone)

    @cached_property
    def config(self) -> Config | None:
        """The run's own, which a fork's first rounds did not have."""
        if self.run.config.exists():
            with self.unless_unreadable("The run's settings"):
                return load_config(str(self.run.config))
        return None

    def settings(self, number: int | None) -> Config | None:
        if number not in self._settings:
            self._settings[number] = None
            with self.unless_unreadable("The settings of the run that this one forks"):
                owner = self.run.owner_of_round(number) if self.summary.fork else self.run
                config = self.config if owner == self.run else load_config(str(owner.config))
                self._settings[number] = config and for_round(config, number)
        return self._settings[number]

    def _finished_stages(self) -> list[StageSummary]:
        return [stage for stage in self.summary.stages if stage.path and stage.state in ("computed", "cached")]
