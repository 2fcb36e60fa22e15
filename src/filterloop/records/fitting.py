"""What SFT and the training of a reward model leave behind."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filterloop.records.stored import Document


class FitReport(Document):
    steps: int
    trainer: Literal["trl", "own"]
    held_out: dict[str, float]
    """`loss`, and for a reward model `accuracy`. Empty if nothing is held out."""


@dataclass(frozen=True)
class FitFolder:
    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def report_file(self) -> Path:
        """Written last."""
        return self.folder / "report.json"

    @property
    def report(self) -> FitReport:
        return FitReport.read(self.report_file)
