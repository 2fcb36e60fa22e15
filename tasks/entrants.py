"""Finding what an evaluation names: each arm's model and reward model, and each suite's games."""

from dataclasses import dataclass, replace
from pathlib import Path

from filterloop.config.evaluation import ArmConfig, PrmConfig, SuiteConfig
from filterloop.config.evaluation_views import view_of, with_model
from filterloop.config.loading import load_config
from filterloop.config.schema import Config
from filterloop.data.sources import find_files
from filterloop.errors import BadInput
from filterloop.evaluation.catalogue import Programme, plan_games
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.evaluation import StepLayout, Verifier
from filterloop.store.home import Home
from filterloop.store.hub import TINY_MODELS, find_model
from filterloop.store.runs import find_run
from filterloop.tasks.model import tiny_model
from filterloop.tasks.reward_models import find_score_model
from filterloop.tasks.run import Run

_HOW_IT_IS_ASKED = {"system", "template", "chat", "chat_template", "chat_template_args"}


@dataclass(frozen=True)
class Entrant:
    name: str
    arm: ArmConfig
    checkpoint: Checkpoint
    verifier: Verifier | None


def find_entrant(run: Run, name: str, arm: ArmConfig, known: dict[str | None, Checkpoint]) -> Entrant:
    """Without a reward model that is yet to be trained. `known` has the models that earlier arms have found."""
    model = _best_model(run, arm.run) if arm.run else arm.model
    view = view_of(with_model(run.config, model), arm, None)
    if view.infer.engine == "openai":
        checkpoint = language_model(run, view, weights=False)
    else:
        checkpoint = known[model] = known.get(model) or language_model(run, view)
    return Entrant(name, arm, checkpoint, find_verifier(arm, run.config))


def with_trained_prm(entrant: Entrant, folder: Path) -> Entrant:
    if not entrant.arm.prm or entrant.verifier:
        return entrant
    return replace(entrant, verifier=process_verifier(entrant.arm.prm, Checkpoint(model=folder)))


def language_model(run: Run, config: Config, *, weights: bool = True) -> Checkpoint:
    if config.model in TINY_MODELS:
        return tiny_model(run.seeing(config))
    with run.display.working_on("finding the model"):
        found = find_model(config, weights=weights)
    folders = (str(folder) for folder in (found.model, found.adapter) if folder)
    # So that `gc` keeps another run's checkpoint.
    run.record.update(starting_model=[*run.record.summary.starting_model, *folders])
    return found


def find_verifier(arm: ArmConfig, config: Config) -> Verifier | None:
    if arm.reward_model:
        folder = find_score_model(arm.reward_model, "reward_model", trust_remote_code=config.trust_remote_code)
        return Verifier(checkpoint=Checkpoint(model=folder))
    if arm.prm and arm.prm.model:
        return process_verifier(arm.prm, find_model(with_model(config, arm.prm.model)))
    return None


def find_programme(suite: SuiteConfig, home: Home) -> Programme:
    assert suite.games
    files = find_files(suite.games.playpen_instances or (), home.downloads)
    return plan_games(suite.games, suite.limit, [file for own in files.values() for file in own])


def process_verifier(settings: PrmConfig, checkpoint: Checkpoint) -> Verifier:
    given = settings.model_dump(include={"separator", "marker", "chat", "good_label"}, exclude_none=True)
    if own := StepLayout.beside(checkpoint.folder):
        # Another policy may well end its steps otherwise. What the model reads must stay as it was in training.
        if other := [name for name in given.keys() - {"separator"} if given[name] != getattr(own, name)]:
            raise BadInput(f"prm.{other[0]}: the model was trained with {getattr(own, other[0])!r}. Unset it.")
        return Verifier(checkpoint=checkpoint, steps=own.model_copy(update=given))
    if not settings.separator:
        raise BadInput('prm.separator: give the text between steps that the model was trained with, such as "\\n\\n".')
    return Verifier(checkpoint=checkpoint, steps=StepLayout(**{"marker": settings.separator} | given))


def _best_model(run: Run, name: str) -> str:
    earlier = find_run(run.home, name)
    if not (best := earlier.summary().best):
        raise BadInput(f"Run {earlier.name} has no checkpoint.")
    if not Path(best.path).is_dir():
        raise BadInput(f"The best checkpoint of run {earlier.name} is gone from {best.path}.")
    asked = (
        config.prompt.model_dump(include=_HOW_IT_IS_ASKED) for config in (load_config(str(earlier.config)), run.config)
    )
    if next(asked) != next(asked):
        run.display.say(f"Run {earlier.name} trained with other `prompt` settings than this config has.")
    return best.path
