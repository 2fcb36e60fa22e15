"""Where every training sample stood after each round."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from filterloop.curriculum.filtering import KEPT
from filterloop.curriculum.histories import RoundFiles
from filterloop.records.samples import Ids, places_of
from filterloop.report.html.text import round_title

STATUS_COLOURS = {
    "too hard": "#d9603b",
    "trainable": "#2563c9",
    "too easy": "#3fb28f",
    "unsure": "#e5b94e",
    "broken": "#6b3f8f",
    "not scored": "#c4cad4",
}
STATUSES = list(STATUS_COLOURS)
_NOT_SCORED = STATUSES.index("not scored")


@dataclass(frozen=True)
class Standing:
    files: RoundFiles
    table: pd.DataFrame
    """The ledger, in the order of the run's samples. One that a fork has added since has an empty row."""
    statuses: NDArray[np.int64]
    """Places in STATUSES."""

    @classmethod
    def of(cls, files: RoundFiles, ledger: pd.DataFrame, ids: Ids) -> Self:
        """`ledger` is as `Statuses` has judged it."""
        table = ledger[["score", "status", "kept", "reason"]].reindex(places_of(ids, ledger["id"]))
        places = pd.Index([name.replace(" ", "_") for name in STATUSES]).get_indexer(pd.Index(table["status"]))
        return cls(files, table, np.where(places >= 0, places, _NOT_SCORED))

    @property
    def title(self) -> str:
        return round_title(self.files.number) + " (refused)" * self.files.refused

    @property
    def kept(self) -> NDArray[np.bool_]:
        return self.table["kept"].eq(True).to_numpy(bool)

    def decisions(self) -> tuple[list[str], NDArray[np.intp]]:
        """Each in a few words, and every sample's place among them."""
        places, reasons = pd.factorize(self.table["reason"].fillna("not in the data yet"))
        words = [reason.replace("_", " ") for reason in reasons]
        kept = [word if word == KEPT else f"kept: {word}" for word in words]
        return [*kept, *(f"left out: {word}" for word in words)], places + len(words) * ~self.kept
