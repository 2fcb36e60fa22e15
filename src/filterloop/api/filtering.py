"""One filtering step on a file, for use beside any trainer."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import ValidationError

from filterloop import plugins
from filterloop.api.inspecting import files_of
from filterloop.config.curriculum import FilterConfig
from filterloop.config.loading import data_settings
from filterloop.config.task import DataConfig, folder_and_split
from filterloop.curriculum.rules import count_dropped, describe_dropped, filter_samples, load_rule
from filterloop.data.formats.fields import column_name
from filterloop.data.io.copying import copy_rows, require_output, require_replaceable
from filterloop.data.io.data_files import DataFile
from filterloop.data.io.rows import RowRef
from filterloop.data.io.score_columns import DIFFICULTY, USUAL_COLUMNS, scores_by_id, scores_in_column, whole_rows
from filterloop.data.io.sources import find_files
from filterloop.data.source_rows import origins_by_reading, picks_of
from filterloop.errors import BadInput
from filterloop.files import expand_home
from filterloop.report.intake import guard_notes
from filterloop.rollout_logs.filtering import Choice, DataRows, LogReport, choose_by_logs
from filterloop.rollout_logs.reading import read_logs
from filterloop.store.home import Home


@dataclass(frozen=True)
class Filtered:
    rows: int
    kept: int
    dropped: dict[str, int]
    """The number of dropped rows for each reason."""
    path: Path | None
    warnings: list[str]
    logs: LogReport | None = None
    """What the logs of `rollouts` showed."""


@dataclass(frozen=True)
class _Candidates:
    rows: int
    scores: pd.DataFrame
    picks: dict[str, RowRef]
    left_out: Counter[str]
    """The number of rows that the policy is not shown, for each reason."""
    warnings: list[str]


def filter(
    file: str | Path | Sequence[str | Path],
    policy: str = "adaptive",
    out: str | Path | None = None,
    *,
    rollouts: str | Path | Sequence[str | Path] = (),
    rollout_columns: Mapping[str, str | None] | None = None,
    score_range: tuple[float, float] | None = None,
    scores: str | Path | None = None,
    score_column: str | None = None,
    format: str = "auto",
    columns: Mapping[str, str | None] | None = None,
    seed: int = 42,
    guard_formulas: bool = True,
    **settings: Any,
) -> Filtered:
    """Write the rows that the policy keeps to `out`, in the file's format. Raise BadInput, and then write nothing.

    `file` is whatever `data.train` may be, and the rows of several files go into one.
    `scores` is a file that `score` wrote; `format` and `columns` must then be as they were for it. Otherwise the
    scores are in a column. `settings` are those under `filter` in a config, such as `max_samples`.
    With `rollouts`, a trainer's logs give the scores. `score_column` is then theirs, and `out` may be left out.
    """
    chosen, data = _filter_settings(policy, settings), data_settings(_listed(file), format, columns)
    reads_scores = load_rule(chosen.policy).reads_scores
    if scores and (score_column or rollouts):
        raise BadInput(
            f"Scores come from --scores or from --{'rollouts' if rollouts else 'score-column'}, not from both."
        )
    if not rollouts and (rollout_columns or score_range):
        raise BadInput("--rollout-column and --score-range describe logs. Name those with --rollouts.")
    if not rollouts and not out:
        raise BadInput("Name the file for the kept rows with --out.")
    column = None if rollouts else score_column or data.columns.get("prior_score")
    headings = [*USUAL_COLUMNS, *(column_name(name) for name in (column, *data.columns.values()) if name)]
    paths, target = files_of(data), expand_home(out) if out else None
    files = [DataFile(path, headings) for source in data.train for path in paths[source]]
    log_sources = data_settings(_listed(rollouts), "auto", None).train if rollouts else []
    log_paths = [path for found in find_files(log_sources, Home.locate().downloads).values() for path in found]
    if target:
        require_output(target, files)
        _require_outside_folders(target, [*data.train, *log_sources])
        require_replaceable(target, [expand_home(scores)] if scores else log_paths)
    if rollouts:
        rows, score_columns = DataRows(files, data, paths), score_column.split(",") if score_column else []
        logs = read_logs(log_paths, rollout_columns or {}, [name.strip() for name in score_columns], score_range)
        choice = choose_by_logs(rows, logs, chosen, seed)
    elif scores:
        choice = _by_scores(_scored_in_a_file(files, data, paths, expand_home(scores)), chosen, seed)
    else:
        found = _scored_in_a_column(files, column, needs_scores=reads_scores, keeps_all=chosen.policy == "none")
        choice = _by_scores(found, chosen, seed)
    dropped = choice.dropped
    if target and not choice.picks:
        raise BadInput(
            f"{policy} keeps no row of {_names(files)}, so nothing was written. Dropped: {describe_dropped(dropped)}."
        )
    warnings = [warning for source in files for warning in source.warnings] + choice.warnings
    guarded = copy_rows(files, choice.picks, target, guard_formulas=guard_formulas) if target else 0
    return Filtered(choice.rows, len(choice.picks), dropped, target, warnings + guard_notes(guarded), choice.report)


def _listed(sources: str | Path | Sequence[str | Path]) -> Sequence[str | Path]:
    return [sources] if isinstance(sources, str | Path) else sources


def _by_scores(found: _Candidates, settings: FilterConfig, seed: int) -> Choice:
    kept, decisions = filter_samples(found.scores, list(found.scores["id"]), settings, seed)
    dropped = dict(Counter(count_dropped(decisions)) + found.left_out)
    return Choice(found.rows, [found.picks[name] for name in kept], dropped, found.warnings)


def _require_outside_folders(out: Path, sources: Sequence[str]) -> None:
    for named in map(folder_and_split, sources):
        if named and out.parent.resolve().is_relative_to(named[0].resolve()):
            raise BadInput(f"{out} is in the folder that is read, and its rows could be read twice. Name another.")


def _names(files: Sequence[DataFile]) -> str:
    return f"{files[0].path} and {len(files) - 1} more" if len(files) > 1 else str(files[0].path)


def _scored_in_a_column(
    files: Sequence[DataFile], named: str | None, *, needs_scores: bool, keeps_all: bool
) -> _Candidates:
    column, by_row = None, dict[RowRef, float]()
    for place, file in enumerate(files):
        own, found = scores_in_column(file, named)
        if own is None and needs_scores:
            raise BadInput(
                f"{file.path} has no row with a `difficulty` or a `prior_score`. Name its column of scores with "
                "--score-column, or give what `filterloop score --out` wrote with --scores."
            )
        column = column or own
        by_row |= {RowRef(place, number): score for number, score in found.items()}
    picks = {str(position): pick for position, pick in enumerate(by_row)}
    scores = pd.DataFrame({"id": list(picks), "score": list(by_row.values())})
    # As in Time-R1, `random` too draws only from rows that have a score.
    usable = scores if keeps_all or column is None else scores.dropna()
    warnings = []
    if broken := len(scores) - len(usable):
        first, top = list(by_row)[int(scores["score"].isna().argmax())], 100 if column == DIFFICULTY else 1
        where = f"row {first.row} of {files[first.file].path.name}" if len(files) > 1 else f"row {first.row}"
        warnings.append(f"A broken row has no {column} from 0 to {top}. The first is {where}.")
    return _Candidates(len(scores), usable, picks, Counter(broken=broken), warnings)


def _scored_in_a_file(
    files: Sequence[DataFile], data: DataConfig, paths: Mapping[str, list[Path]], scores_file: Path
) -> _Candidates:
    scores, rows = pd.DataFrame(scores_by_id(scores_file)), sum(1 for file in files for _ in whole_rows(file))
    origins = origins_by_reading(data, paths, scores["id"])
    matched = origins.select(["id"]).to_pandas().merge(scores, on="id")
    if matched.empty:
        raise BadInput(
            f"No id in {scores_file}, such as {scores['id'][0]!r}, is that of a row of {_names(files)}. Give the file "
            "that was scored, and its config's data.columns and data.format as --column and --format."
        )
    ids = list(matched["id"])
    picks = dict(zip(ids, picks_of(ids, origins, dict(zip(ids, matched["score"], strict=True))), strict=True))
    warnings = []
    if unscored := rows - len(matched):
        warnings.append("An unscored row was held out, set aside, beyond data.limit, or has changed since.")
    return _Candidates(rows, matched, picks, Counter(unscored=unscored), warnings)


def _filter_settings(policy: str, given: Mapping[str, Any]) -> FilterConfig:
    settings = {name: value for name, value in given.items() if value is not None}
    try:
        return FilterConfig(policy=plugins.anchor(policy, Path.cwd()), **settings)
    except ValidationError as error:
        problem = error.errors()[0]
        name = f"--{str(problem['loc'][0]).replace('_', '-')}: " if problem["loc"] else ""
        raise BadInput(f"{name}{problem['msg']}.") from None
