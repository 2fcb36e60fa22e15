"""How two runs differ: in their settings, in the first stage that they do not share, and in their results."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from filterloop.comparison.arms import charges
from filterloop.comparison.results import judged_difference, last_test_stage, scores_on_test
from filterloop.config.differences import differing_keys
from filterloop.config.fields import flatten
from filterloop.config.loading import load_config
from filterloop.config.secrets import hide_secrets
from filterloop.errors import BadInput
from filterloop.kernels.stats import samples_interval
from filterloop.privacy import masked
from filterloop.records.comparison import Difference, Divergence, RunDiff
from filterloop.records.summary import RunSummary
from filterloop.store.cache import Key
from filterloop.store.key_changes import key_changes, without_versions
from filterloop.store.runs import RunFolder

# Test scores compare only if these inputs of the test stage's key are equal.
_TEST_MEASURE = ("test samples", "reward", "grading")


def diff_runs(first: RunFolder, second: RunFolder) -> RunDiff:
    summaries = first.summary(), second.summary()
    settings = _settings(first), _settings(second)
    results = [dict(_results(summary)) for summary in summaries]
    names = sorted({**results[0], **results[1]}, key=_place)
    pairs = {name: (results[0].get(name), results[1].get(name)) for name in names}
    finished = [_finished_stages(summary) for summary in summaries]
    test_difference, test_differs_in = _compare_tests(*summaries)
    return RunDiff(
        runs=(first.name, second.name),
        names=(summaries[0].name, summaries[1].name),
        settings={key: (settings[0].get(key), settings[1].get(key)) for key in differing_keys(*settings)},
        results={name: pair for name, pair in pairs.items() if pair != (None, None)},
        shared_stages=len({*finished[0].values()} & {*finished[1].values()}),
        diverges_at=_divergence(*finished),
        test_difference=test_difference,
        test_differs_in=test_differs_in,
    )


def _settings(run: RunFolder) -> dict[str, Any]:
    if not run.config.exists():
        raise BadInput(f"Run {run.name} failed before its settings were read, so it has none to compare.")
    settings = masked(load_config(str(run.config)).model_dump(mode="json"))
    # A reward's parts are blocks in a list, and are compared one by one.
    parts = settings["reward"]
    settings["reward"] = dict(zip(map(str, range(len(parts))), parts, strict=True))
    return dict(flatten(settings))


def _results(summary: RunSummary) -> Iterator[tuple[str, Any]]:
    yield from {"state": summary.state_text, "rounds": len(summary.rounds), "baseline": summary.baseline}.items()
    for row in summary.rounds:
        yield from ((f"round.{row.round}.{name}", getattr(row, name)) for name in ("validation", "kept"))
    for one in summary.rescorings:
        yield f"{'baseline' if one.round is None else f'round.{one.round}'}.scored_again", one.validation
    if summary.best:
        yield from {"best.round": summary.best.round, "best.validation": summary.best.validation}.items()
    if summary.test:
        yield from {"test.start": summary.test.start, "test.best": summary.test.best}.items()
    if summary.rounds and all(row.training and row.scoring for row in summary.rounds):
        yield from ((f"compute.{name}", value) for name, value in charges(summary)[-1])
    for arm in summary.evaluation.arms if summary.evaluation else ():
        yield from ((f"evaluation.{suite}.{arm.name}", result.score) for suite, result in arm.suites.items())


def _place(name: str) -> int:
    """Keep the rounds together where the second run has more of them."""
    order = ("state", "rounds", "baseline", "round", "best", "test", "compute", "evaluation")
    return order.index(name.partition(".")[0])


def _finished_stages(summary: RunSummary) -> dict[str, Path]:
    stages = (stage for stage in reversed(summary.stages) if stage.path and stage.state in ("computed", "cached"))
    # A fork lists its own intake before the one that it inherits, and the first of a title counts.
    paths = {stage.title: Path(str(stage.path)) for stage in stages}
    return {stage.title: paths[stage.title] for stage in summary.stages if stage.title in paths}


def _divergence(first: dict[str, Path], second: dict[str, Path]) -> Divergence | None:
    """The stage's keys also show an edit to a data file or a reward, which leaves the settings as they were."""
    if not (title := next((title for title in first if second.get(title, first[title]) != first[title]), None)):
        return None
    with suppress(OSError):
        changes = key_changes(Key.read(first[title]), Key.read(second[title]))
        # An earlier release had secrets in its keys, and a change hides only those of its first key.
        why = [str(replace(change, after=hide_secrets(change.name, change.after, {}))) for change in changes]
        return Divergence(stage=title, why=why or ["it was computed again from the same inputs"])
    return Divergence(stage=title, why=[])


def _compare_tests(first: RunSummary, second: RunSummary) -> tuple[Difference | None, list[str]]:
    """Return the paired difference of the test scores, or else the inputs that keep them from being compared."""
    if not (first.test and second.test):
        return None, []
    with suppress(OSError):  # `gc` may have freed the stages
        keys = [Key.read(last_test_stage(summary)).inputs for summary in (first, second)]
        keys = [{**inputs, "reward": without_versions(inputs.get("reward", ()))} for inputs in keys]
        if differing := [name for name in _TEST_MEASURE if keys[0].get(name) != keys[1].get(name)]:
            return None, differing
        differences = np.asarray((scores_on_test(second) - scores_on_test(first)).dropna(), np.float64)
        if len(differences) > 1:
            return judged_difference(*samples_interval(differences)), []
    return None, []
