"""The part of `filterloop check` that covers the `evaluate` block."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from filterloop.api.check.preflight import require_ready_to_evaluate
from filterloop.api.check.rehearsal import ScratchJobs
from filterloop.comparison.evaluation.catalogue import find_game_suite
from filterloop.comparison.evaluation.feasibility import naming
from filterloop.comparison.evaluation.results import differences
from filterloop.config.defaults import decided
from filterloop.config.evaluation import ArmConfig, SuiteConfig
from filterloop.config.evaluation_views import suites_of, view_of, with_model
from filterloop.config.schema import Config
from filterloop.launch.placement import Placer
from filterloop.records.checkpoints import Checkpoint
from filterloop.runtime.defaults import model_defaults
from filterloop.runtime.preflight import Upcoming, fitting_config, reward_model_folders
from filterloop.runtime.reward_models import find_verifier
from filterloop.store.home import Home
from filterloop.store.hub import TINY_MODELS, find_model
from filterloop.store.runs import best_model_of, find_run

_USUAL_PROMPT_TOKENS = 1024


def describe_evaluation(config: Config) -> Iterator[str]:
    """Yield a description of the suites and arms. Raise BadInput if the evaluation cannot work."""
    if not config.evaluate:
        return
    require_ready_to_evaluate(config)
    for title, suite in suites_of(config).items():
        if suite and suite.games:
            with naming(f"The suite {title}"):
                game_suite = find_game_suite(suite, Home.locate().downloads)
            yield f"{title}: {len(game_suite.episodes)} episodes of {', '.join(g.name for g in game_suite.games)}."
    (baseline, first), *others = config.evaluate.arms.items()
    for title, arm in config.evaluate.arms.items():
        with naming(f"The arm {title}"):
            if arm.run:
                best_model_of(find_run(Home.locate(), arm.run))
            elif (own := with_model(config, arm.model)).model not in TINY_MODELS:
                find_model(own, weights=False)
            find_verifier(arm, config)
    for title, arm in others:
        yield f"{title} differs from {baseline} in {', '.join(differences(arm, first, config)) or 'nothing'}."


def with_evaluation_defaults(config: Config, jobs: ScratchJobs) -> Config:
    assert config.evaluate
    models = [_model_of(arm, config, jobs) for arm in config.evaluate.arms.values()]
    return decided(config, model_defaults(config, models))


def _model_of(arm: ArmConfig, config: Config, jobs: ScratchJobs) -> Checkpoint:
    name = best_model_of(find_run(Home.locate(), arm.run)) if arm.run else arm.model
    return jobs.starting_model(with_model(config, name), weights=False)


def evaluation_stages(config: Config, placer: Placer, jobs: ScratchJobs) -> Iterator[Upcoming]:
    """Arms that load the same models in the same way count once."""
    if not config.evaluate:
        return
    training, trained_prm, seen = config.evaluate.train_prm, None, []
    if training:
        own = fitting_config(config, training)
        trained_prm = jobs.starting_model(with_model(config, training.model), weights=False).model
        yield Upcoming("prm", own, placer.training(own), trained_prm, _prompt_tokens(config))
    for title, arm in config.evaluate.arms.items():
        start, found = _model_of(arm, config, jobs), find_verifier(arm, config)
        verifier = found.checkpoint.model if found else trained_prm if arm.prm else None
        for suite in suites_of(config).values():
            for stage in _stages_of_an_arm(view_of(config, arm, suite), placer, start, verifier, suite):
                if (loads := (stage.kind, stage.models, stage.placement.runtime, stage.fills_the_context)) not in seen:
                    seen.append(loads)
                    yield replace(stage, qualifier=f"for the arm {title}")


def _stages_of_an_arm(
    view: Config, placer: Placer, start: Checkpoint, verifier: Path | None, suite: SuiteConfig | None
) -> Iterator[Upcoming]:
    placement, tokens = placer.inference(view), _prompt_tokens(view)
    reward_models = reward_model_folders(view, placement, start.model)
    stage = Upcoming("infer", view, placement, start.model, tokens, reward_models=reward_models, adapter=start.adapter)
    if suite and suite.games:
        # A game's verifier shares the device, and vLLM must have room for the longest dialogue.
        is_unbounded = placement.runtime.engine == "vllm" and not view.prompt.max_tokens
        yield replace(stage, reward_models=[verifier] if verifier else [], fills_the_context=is_unbounded)
        return
    yield stage
    if verifier and placement.runtime.engine != "openai":
        yield Upcoming("verify", view, placement, verifier, tokens)


def _prompt_tokens(config: Config) -> int:
    """Return an assumed prompt length, since `check` does not take in a suite's samples."""
    return config.prompt.max_tokens or _USUAL_PROMPT_TOKENS
