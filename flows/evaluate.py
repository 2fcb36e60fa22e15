"""The evaluation flow: it finds each arm's models, and scores each arm on each suite."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from filterloop.comparison.evaluation.catalogue import find_game_suite
from filterloop.comparison.evaluation.feasibility import naming
from filterloop.comparison.evaluation.outcomes import GameOutcomes, Outcomes, SampleOutcomes
from filterloop.config.evaluation import ArmConfig
from filterloop.config.evaluation_views import suites_of, view_of, with_model
from filterloop.config.loading import load_config, save_config
from filterloop.flows.deployed import deployed_flow
from filterloop.records.checkpoints import Checkpoint, FitFolder
from filterloop.runtime.comparisons import report_evaluation
from filterloop.runtime.defaults import decide_by_model
from filterloop.runtime.lifetime import open_run
from filterloop.runtime.request import Request
from filterloop.runtime.reward_models import find_verifier, process_verifier, with_evaluated_commits
from filterloop.runtime.run import Run
from filterloop.store.runs import best_model_of, find_run
from filterloop.tasks.fit import train_prm
from filterloop.tasks.model import language_model
from filterloop.tasks.suites import ResolvedArm, answer_suite, play_suite

_PROMPT_SETTINGS = {"system", "template", "chat", "chat_template", "chat_template_args"}


@deployed_flow("evaluate")
def evaluate(
    config: str = "demo-eval",
    overrides: list[str] | None = None,
    resume: str | None = None,
    rerun: list[str] | None = None,
    name: str | None = None,
) -> dict[str, Any]:
    """Score each arm on each suite, and return the run's summary, with the comparison under `evaluation`.

    Args:
        config: A recipe's name, or the path of a YAML file on the worker's machine.
        overrides: Settings to change, each as key=value, such as evaluate.arms.guided.n=8.
        resume: An earlier evaluation, by its name or its id. Its settings replace the config.
        rerun: Stages to compute although they are cached, such as generate.
        name: A name by which commands and configs can refer to the run.
    """
    with open_run(Request(config, overrides or (), resume, None, rerun or (), "evaluate", name or None)) as run:
        with run.display.working_on("finding the models"):
            run.config = with_evaluated_commits(run.config)
        save_config(run.config, run.record.files.config)
        suites, game_suites = suites_of(run.config), {}
        for title, suite in suites.items():
            if suite and suite.games:
                with naming(f"The suite {title}"):
                    game_suites[title] = find_game_suite(suite, run.home.downloads)
        arms, prm = _resolved_arms(run)
        decide_by_model(run, *(one.checkpoint for one in arms))
        outcomes: dict[str, Outcomes] = {}
        for title, suite in suites.items():
            with naming(f"The suite {title}"):
                if suite and suite.games:
                    played = {one.name: play_suite(run, title, suite, game_suites[title], one) for one in arms}
                    outcomes[title] = GameOutcomes(played)
                else:
                    outcomes[title] = SampleOutcomes({one.name: answer_suite(run, title, suite, one) for one in arms})
        report_evaluation(run, outcomes, game_suites, prm)
    return run.record.summary.model_dump(mode="json")


def _resolved_arms(run: Run) -> tuple[list[ResolvedArm], FitFolder | None]:
    assert run.config.evaluate
    arms, models = [], dict[str | None, Checkpoint]()
    for name, arm in run.config.evaluate.arms.items():
        with naming(f"The arm {name}"):
            arms.append(resolve_arm(run, name, arm, models))
    if not run.config.evaluate.train_prm:
        return arms, None
    with naming("evaluate.train_prm"):
        prm = train_prm(run, models)
    return [with_trained_prm(resolved, prm.model) for resolved in arms], prm


def resolve_arm(run: Run, name: str, arm: ArmConfig, known: dict[str | None, Checkpoint]) -> ResolvedArm:
    """Find an arm's model, and its verifier unless that is yet to be trained. `known` has earlier arms' models."""
    model = _best_model(run, arm.run) if arm.run else arm.model
    view = view_of(with_model(run.config, model), arm, None)
    if view.infer.engine == "openai":
        checkpoint = language_model(run, view, weights=False)
    else:
        checkpoint = known[model] = known.get(model) or language_model(run, view)
    return ResolvedArm(name, arm, checkpoint, find_verifier(arm, run.config))


def with_trained_prm(resolved: ResolvedArm, folder: Path) -> ResolvedArm:
    if not resolved.arm.prm or resolved.verifier:
        return resolved
    return replace(resolved, verifier=process_verifier(resolved.arm.prm, Checkpoint(model=folder)))


def _best_model(run: Run, name: str) -> str:
    earlier = find_run(run.home, name)
    path = best_model_of(earlier)
    asked = (
        config.prompt.model_dump(include=_PROMPT_SETTINGS) for config in (load_config(str(earlier.config)), run.config)
    )
    if next(asked) != next(asked):
        run.display.say(f"Run {earlier.name} trained with other `prompt` settings than this config has.")
    return path
