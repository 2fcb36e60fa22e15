"""A run's results as DataFrames."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from filterloop.curriculum.histories import RoundFiles, Statuses, round_numbers
from filterloop.errors import BadInput
from filterloop.records.ledger import LedgerRow
from filterloop.report.rollouts import training_rollouts
from filterloop.store.relocation import open_home
from filterloop.store.runs import RunFolder, find_run

_ROUND_COLUMNS = ["round", "pool", "kept", "validation", "accepted", "path"]


@dataclass(frozen=True, repr=False)
class RunResult:
    """A run in the store. Everything is read when it is asked for, so a run that is going on shows what it has."""

    _run: RunFolder

    def __repr__(self) -> str:
        summary = self._run.summary()
        scores = {"validation": summary.best and summary.best.validation, "test": summary.test and summary.test.best}
        known = [f"{name} {score:.3f}" for name, score in scores.items() if score is not None]
        return f"<Run {', '.join([summary.title, summary.state_text, *known])}>"

    @property
    def id(self) -> str:
        return self._run.name

    @property
    def name(self) -> str | None:
        return self._run.summary().name

    @property
    def state(self) -> str:
        return self._run.summary().state

    @property
    def best_model(self) -> str | None:
        """The folder of the best checkpoint, which `from_pretrained` loads."""
        best = self._run.summary().best
        return best.path if best else None

    @property
    def summary(self) -> dict[str, Any]:
        """What `status --json` prints."""
        return self._run.summary().model_dump(mode="json")

    def rounds(self) -> pd.DataFrame:
        """Return a row for each finished round. Nested figures have dotted names, such as `dropped.too_easy`."""
        table = pd.json_normalize(self.summary["rounds"])
        table = table.reindex(columns=list(dict.fromkeys([*_ROUND_COLUMNS, *table.columns])))
        dropped = [name for name in table.columns if name.startswith("dropped.")]
        return table.fillna(dict.fromkeys(dropped, 0)).astype(dict.fromkeys(dropped, int) | {"validation": float})

    def ledger(self, round: int | None = None) -> pd.DataFrame:
        """Return a row for each training sample in each round, or in one. The baseline's rows have no round."""
        summary = self._run.summary()
        statuses, tables = Statuses(), []
        numbers = [one for one in round_numbers(summary) if round is None or one is None or one <= round]
        for files in filter(None, (RoundFiles.find(summary, number) for number in numbers)):
            # A sample's status may be that of an earlier round.
            judged = statuses.judge(files, files.ledger())
            tables += [judged.assign(round=files.number)] if round in (None, files.number) else []
        if round is not None and not tables:
            raise BadInput(f"Run {summary.title} has no ledger for round {round}. Rounds count from 0.")
        if not tables:
            return pd.DataFrame(columns=["round", "id", *LedgerRow.model_fields])
        table = pd.concat(tables, ignore_index=True)
        return table[["round", *table.columns.drop("round")]].astype({"round": "Int64"})

    def rollouts(self, round: int | None = None, step: int | None = None) -> pd.DataFrame:
        """Return a row for each training rollout. Steps count from 1, through the run or within `round`."""
        return training_rollouts(self._run, round, step)


def load(run: str | None = None) -> RunResult:
    """Find a run by its name or its id. The default is the latest."""
    return RunResult(find_run(open_home(), run))
