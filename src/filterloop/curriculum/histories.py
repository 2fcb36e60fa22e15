"""One sample's way through a run, read from the stages' files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from filterloop.curriculum.ledger import join_ledger, with_training
from filterloop.errors import BadInput, did_you_mean
from filterloop.records.checkpoints import TrainFolder
from filterloop.records.ledger import Example, FilterFolder, LedgerRow, SampleRound, ScoreFolder
from filterloop.records.samples import Sample, Splits, read_ids, read_samples
from filterloop.records.stored import read_table
from filterloop.records.summary import RunSummary

_MOST_IDS_TO_SUGGEST_FROM = 20_000


def find_sample(summary: RunSummary, sample_id: str) -> Sample:
    """A training sample before a held-out one, since ids are unique only within a set."""
    if not (folder := stage_folder(summary, None, "intake")):
        raise BadInput(f"Run {summary.run} has not taken in its data yet.")
    splits = Splits(folder)
    for split in ("train", "validation", "test"):
        if sample_id in read_ids(splits.file(split)):
            return read_samples(splits.file(split), [sample_id])[0]
    ids = read_ids(splits.first_pool)[:_MOST_IDS_TO_SUGGEST_FROM]
    aside = f" It set {summary.set_aside} rows aside; `filterloop check` says why." * bool(summary.set_aside)
    raise BadInput(f"Run {summary.run} has no sample {sample_id!r}.{aside} {_hint(sample_id, ids)}")


def rounds_of(summary: RunSummary, sample_id: str) -> Iterator[SampleRound]:
    """Each round whose filter has run. The baseline's is round None."""
    refused = {row.round for row in summary.rounds if not row.accepted}
    was_in_pool = True
    for number in dict.fromkeys(stage.round for stage in summary.stages):
        filtered, scored, trained = (stage_folder(summary, number, name) for name in ("filter", "score", "train"))
        inferred = stage_folder(summary, number, "baseline" if number is None else "infer")
        if not (filtered and scored and inferred):
            continue
        training, scoring = TrainFolder(trained).all_rollouts() if trained else (), inferred / "train.parquet"
        # A fork may have added the sample since.
        if row := _ledger_row(FilterFolder(filtered), ScoreFolder(scored), training, scoring, sample_id):
            examples = _examples([*((file, "training") for file in training), (scoring, "scoring")], sample_id)
            yield SampleRound(
                **row, round=number, was_in_pool=was_in_pool, refused=number in refused, examples=examples
            )
            was_in_pool = was_in_pool if number in refused else row["kept"]


def _hint(sample_id: str, ids: Sequence[str]) -> str:
    hint = did_you_mean(sample_id, ids)
    return hint if hint.startswith("Did") else f"Its ids look like {ids[0]!r}; `filterloop inspect` lists a file's."


def stage_folder(summary: RunSummary, number: int | None, name: str) -> Path | None:
    """The first of its kind: a fork lists its own intake before the one that it inherits."""
    stages = [s for s in summary.stages if (s.round, s.name, s.subject) == (number, name, None) and s.path]
    if not (stage := next((s for s in stages if s.state in ("computed", "cached")), None)):
        return None
    if not Path(str(stage.path)).is_dir():
        raise BadInput(f"The {stage.title} stage of run {summary.run} is gone, as after `filterloop gc --forget`.")
    return Path(str(stage.path))


def _ledger_row(
    filtered: FilterFolder, scored: ScoreFolder, training: Sequence[Path], scoring: Path, sample_id: str
) -> dict[str, Any] | None:
    if filtered.ledger.exists():
        ledger = read_table(filtered.ledger).filter(pc.field("id") == sample_id).to_pandas()
    else:  # written by a release that kept none
        decisions = read_table(filtered.decisions).filter(pc.field("id") == sample_id).to_pandas()
        seen = with_training(read_table(scored.scores).to_pandas(), training, scoring, [sample_id])
        ledger = join_ledger(seen, decisions)
    rows = ledger.astype(object).where(ledger.notna(), None).to_dict("records")
    return LedgerRow.model_validate(rows[0]).model_dump() if rows else None


def _examples(files: Sequence[tuple[Path, str]], sample_id: str) -> list[Example]:
    """The best, the worst and one that could not be graded. Of equals, the latest."""
    found = [
        Example.model_validate(row | {"made_for": made_for})
        for file, made_for in reversed(files)
        for row in reversed(read_table(file).filter(pc.field("sample_id") == sample_id).to_pylist())
    ]
    graded = [example for example in found if example.score is not None]
    ends = [end(graded, key=lambda example: example.score or 0) for end in (max, min)] if graded else []
    return list(dict.fromkeys([*ends, *[example for example in found if example.score is None][:1]]))
