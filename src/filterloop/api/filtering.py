"""One filtering step on a file, for use beside any trainer."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import ValidationError

from filterloop import plugins
from filterloop.api.data_options import data_settings
from filterloop.config.curriculum import FilterConfig
from filterloop.config.task import DataConfig
from filterloop.curriculum.filtering import count_dropped, describe_dropped, filter_samples
from filterloop.curriculum.policies import load_policy
from filterloop.data.copying import copy_rows, require_output, require_replaceable
from filterloop.data.data_files import DataFile
from filterloop.data.fields import column_name
from filterloop.data.origins import origins_by_reading
from filterloop.data.rows import Pick
from filterloop.data.score_columns import DIFFICULTY, USUAL_COLUMNS, scores_by_id, scores_in_column, whole_rows
from filterloop.errors import BadInput
from filterloop.report.copies import guard_notes


@dataclass(frozen=True)
class Filtered:
    rows: int
    kept: int
    dropped: dict[str, int]
    """By reason."""
    path: Path
    warnings: list[str]


@dataclass(frozen=True)
class _Candidates:
    rows: int
    scores: pd.DataFrame
    picks: dict[str, Pick]
    left_out: Counter[str]
    """The rows that the policy is not shown, by reason."""
    warnings: list[str]


def filter(
    file: str | Path,
    policy: str,
    out: str | Path,
    *,
    scores: str | Path | None = None,
    score_column: str | None = None,
    format: str = "auto",
    columns: Mapping[str, str | None] | None = None,
    seed: int = 42,
    guard_formulas: bool = True,
    **settings: Any,
) -> Filtered:
    """Writes the rows that the policy keeps to `out`, in the file's format. Raises BadInput, and then writes nothing.

    `scores` is a file that `score` wrote; `format` and `columns` must then be as they were for it. Otherwise the
    scores are in a column. `settings` are those under `filter` in a config, such as `max_samples`.
    """
    chosen, data = _filter_settings(policy, settings), data_settings([file], format, columns)
    reads_scores = load_policy(chosen.policy).reads_scores
    if scores and score_column:
        raise BadInput("Scores come from --scores or from --score-column, not from both.")
    column = score_column or data.columns.get("prior_score")
    headings = [*USUAL_COLUMNS, *(column_name(name) for name in (column, *data.columns.values()) if name)]
    source, target = DataFile(Path(file).expanduser(), headings), Path(out).expanduser()
    require_output(target, [source])
    if scores:
        require_replaceable(target, [scores := Path(scores).expanduser()])
        found = _scored_apart(source, data, scores)
    else:
        found = _scored_in_a_column(source, column, needs_scores=reads_scores, keeps_all=chosen.policy == "none")
    kept, decisions = filter_samples(found.scores, list(found.scores["id"]), chosen, seed)
    dropped = dict(Counter(count_dropped(decisions)) + found.left_out)
    if not kept:
        raise BadInput(
            f"{policy} keeps no row of {file}, so nothing was written. Dropped: {describe_dropped(dropped)}."
        )
    guarded = copy_rows([source], [found.picks[name] for name in kept], target, guard_formulas=guard_formulas)
    return Filtered(found.rows, len(kept), dropped, target, found.warnings + guard_notes(guarded))


def _scored_in_a_column(file: DataFile, named: str | None, *, needs_scores: bool, keeps_all: bool) -> _Candidates:
    column, by_row = scores_in_column(file, named)
    if column is None and needs_scores:
        raise BadInput(
            f"{file.path} has no row with a `difficulty` or a `prior_score`. Name its column of scores with "
            "--score-column, or give what `filterloop score --out` wrote with --scores."
        )
    picks = {str(position): Pick(0, number) for position, number in enumerate(by_row)}
    scores = pd.DataFrame({"id": list(picks), "score": list(by_row.values())})
    # As in Time-R1, `random` too draws only from rows that have a score.
    usable = scores if keeps_all or column is None else scores.dropna()
    warnings = []
    if broken := len(scores) - len(usable):
        first, top = list(by_row)[int(scores["score"].isna().argmax())], 100 if column == DIFFICULTY else 1
        warnings.append(f"A broken row has no {column} from 0 to {top}. The first is row {first}.")
    return _Candidates(len(scores), usable, picks, Counter(broken=broken), warnings)


def _scored_apart(file: DataFile, data: DataConfig, scores_file: Path) -> _Candidates:
    scores, rows = pd.DataFrame(scores_by_id(scores_file)), sum(1 for _ in whole_rows(file))
    origins = origins_by_reading(data, {data.train[0]: [file.path]}, scores["id"]).to_pandas()
    row_of = dict(zip(origins["id"], origins["row"].tolist(), strict=True))
    matched = origins[["id"]].merge(scores, on="id")
    if matched.empty:
        raise BadInput(
            f"No id in {scores_file}, such as {scores['id'][0]!r}, is that of a row of {file.path}. Give the file that "
            "was scored, and its config's data.columns and data.format as --column and --format."
        )
    picks = {name: Pick(0, row_of[name], score) for name, score in zip(matched["id"], matched["score"], strict=True)}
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
