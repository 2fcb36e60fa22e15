"""An evaluation's results: how the arms differ in settings and scores, and the files for playpen and clembench."""

import json
from collections.abc import Mapping
from pathlib import Path

from filterloop.comparison.evaluation.outcomes import Outcomes
from filterloop.comparison.results import judged_difference
from filterloop.config.evaluation import ArmConfig
from filterloop.config.evaluation_views import server_of
from filterloop.config.schema import Config
from filterloop.files import write_text
from filterloop.records.comparison import Difference
from filterloop.records.evaluation import ROLLOUTS, ArmResult, EvaluationReport
from filterloop.records.stored import read_batches
from filterloop.records.summary import RunSummary


def model_name(arm: ArmConfig, config: Config) -> str:
    if server := server_of(config, arm):
        return str(server.model)
    return f"run {arm.run}" if arm.run else arm.model or "@".join(filter(None, (config.model, config.revision)))


def differences(arm: ArmConfig, other: ArmConfig, config: Config) -> list[str]:
    ours, theirs = _settings(arm, config), _settings(other, config)
    return [name for name in ours if name in theirs and ours[name] != theirs[name]]


def arm_results(config: Config, suites: Mapping[str, Outcomes]) -> list[ArmResult]:
    assert config.evaluate
    arms = config.evaluate.arms
    baseline, results = next(iter(arms)), []
    for name, arm in arms.items():
        twin = random_twin(name, config)
        found = {
            suite: outcomes.result(name).model_copy(
                update={
                    "difference": _difference(outcomes, name, baseline if name != baseline else None),
                    "over_random": _difference(outcomes, name, twin),
                }
            )
            for suite, outcomes in suites.items()
        }
        results.append(
            ArmResult(
                name=name,
                strategy=arm.strategy,
                model=model_name(arm, config),
                scores={suite: result.score for suite, result in found.items()},
                suites=found,
                differs_in=differences(arm, arms[baseline], config),
            )
        )
    return results


def random_twin(name: str, config: Config) -> str | None:
    """Return the arm that has the same candidates but picks among them at random, if there is one."""
    assert config.evaluate
    arms = config.evaluate.arms
    at_random = (other for other, arm in arms.items() if arm.strategy == "random")
    return next((other for other in at_random if differences(arms[name], arms[other], config) == ["strategy"]), None)


def _settings(arm: ArmConfig, config: Config) -> dict[str, object]:
    """Return the arm's settings, without those that its strategy ignores."""
    plan, prm = arm.plan, arm.prm and arm.prm.model_dump(exclude={"aggregation"})
    return {
        "model": model_name(arm, config),
        # Greedy decoding is sampling at a temperature of 0.
        "strategy": arm.strategy.replace("greedy", "sample"),
        **({"reward model": arm.reward_model or prm} if arm.strategy == "best-of-n" else {}),
        **({"aggregation": arm.aggregation} if arm.prm else {}),
        # The mean of more samples estimates the same score.
        "n": 1 if arm.strategy == "sample" else plan.rollouts,
        "temperature": plan.temperature,
        "top_p": plan.top_p,
        "top_k": plan.top_k,
        "max_completion_tokens": arm.max_completion_tokens or config.prompt.max_completion_tokens,
    }


def _difference(outcomes: Outcomes, name: str, other: str | None) -> Difference | None:
    interval = outcomes.difference(name, other) if other else None
    return judged_difference(*interval) if interval else None


def write_results(summary: RunSummary, folder: Path) -> None:
    report = summary.evaluation
    assert report
    write_text(folder / "evaluation.json", report.model_dump_json(indent=1))
    write_playpen_scores(report, folder)
    for stage in summary.stages:
        if stage.name == "play":
            suite, _, arm = str(stage.subject).partition(", ")
            _write_clem_results(Path(str(stage.path), ROLLOUTS), folder / suite / arm)


def write_playpen_scores(report: EvaluationReport, folder: Path) -> None:
    for arm in report.arms:
        if scores := _playpen_scores(report, arm):
            write_text(folder / f"{arm.name}.val.json", json.dumps(scores))


def _write_clem_results(episodes: Path, folder: Path) -> None:
    """Write one model's folder of results, as `clem eval` and `clem transcribe` read it."""
    for batch in read_batches(episodes):
        for files in batch["text"].to_pylist():
            for name, text in json.loads(files).items():
                (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
                file.write_text(text, encoding="utf-8")


def _playpen_scores(report: EvaluationReport, arm: ArmResult) -> dict[str, float | bool]:
    """Return each measure's score on the suite that playpen plays, or else on the first suite with that measure."""
    scores: dict[str, float | bool] = {}
    for measure in ("clemscore", "statscore"):
        if suites := {name: facts for name, facts in report.suites.items() if facts.measure == measure}:
            name = max(suites, key=lambda name: bool(suites[name].comparable_with_playpen))
            scores[measure] = arm.scores[name]
            if not suites[name].comparable_with_playpen:
                scores["comparable_with_playpen"] = False
    return scores
