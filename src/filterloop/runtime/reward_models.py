"""Finding the reward models, the critic and the verifiers that a config names, in folders or on the Hub."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

from filterloop.config.evaluation import ArmConfig, PrmConfig
from filterloop.config.evaluation_views import with_model
from filterloop.config.fields import with_marked
from filterloop.config.schema import Config, RolloutSpec
from filterloop.config.section import MODEL
from filterloop.config.task import GENERATED, TO_BE_TRAINED, RewardPart, model_prompt
from filterloop.config.training import NEW_CRITIC
from filterloop.errors import BadInput
from filterloop.models.score_files import find_head
from filterloop.records.checkpoints import Checkpoint, Critic
from filterloop.records.evaluation import StepLayout, Verifier
from filterloop.records.jobs import IntakeJob, Job, RolloutJob
from filterloop.rewards.models import calibration_of
from filterloop.store.hub import find_model, model_folder
from filterloop.store.vocabularies import why_inputs_differ

AnyJob = TypeVar("AnyJob", bound=Job)

Spec = TypeVar("Spec", bound=RolloutSpec)
_downloaded: dict[tuple[str, str, bool], Path] = {}
_NEW_HEAD = "The critic starts as the policy's model with a new head"


def find_score_model(name: str, setting: str, *, trust_remote_code: bool = False, for_critic: bool = False) -> Path:
    """`name` is a folder, or the Hub's OWNER/NAME[@REVISION]. Raise BadInput unless it has a trained head."""
    try:
        folder = _folder(name, trust_remote_code)
        find_head(folder, for_critic=for_critic)
    except BadInput as error:
        raise BadInput(f"{setting}: {str(error).removeprefix('model: ')}") from None
    return folder


def reward_model_folder(part: RewardPart, config: RolloutSpec) -> Path:
    return find_score_model(str(part.model), "reward.model", trust_remote_code=config.trust_remote_code)


def named_critic(config: Config) -> str | None:
    name = config.train.ppo.critic
    return name if config.train.algorithm == "ppo" and name != NEW_CRITIC else None


def critic_folder(name: str, config: Config) -> Path:
    return find_score_model(name, "train.ppo.critic", trust_remote_code=config.trust_remote_code, for_critic=True)


def existing_models(config: RolloutSpec) -> list[RewardPart]:
    """Return the parts that are models, without any that `align` has yet to train."""
    return [part for part in config.reward if part.model and not part.model.startswith(TO_BE_TRAINED)]


def describe_reward_models(config: Config) -> Iterator[str]:
    """Yield each reward model's calibration in words. Raise BadInput for a model that cannot be used."""
    for part in filter(lambda part: part.model, config.reward):
        model_prompt(part, config.prompt)
    for part in existing_models(config):
        if calibration := calibration_of(part, reward_model_folder(part, config)):
            yield f"The reward model {part.model} has center {calibration.center:g} and scale {calibration.scale:g}."
        else:
            yield (
                f"The reward model {part.model} has no calibration, so its scores are the sigmoid of its values. "
                "If they crowd near 0 or 1, give it the center and scale that `filterloop grade` suggests."
            )


def with_commits(config: Config) -> Config:
    """Name the Hub's reward models and critic by their commits, so that a push to one does not upset a resume."""

    def pinned(name: str, folder: Path) -> str:
        return name if Path(name).is_dir() else f"{name.partition('@')[0]}@{folder.name}"

    if name := named_critic(config):
        ppo = config.train.ppo.model_copy(update={"critic": pinned(name, critic_folder(name, config))})
        config = config.model_copy(update={"train": config.train.model_copy(update={"ppo": ppo})})
    return _renamed(config, lambda part, folder: pinned(str(part.model), folder))


def with_evaluated_commits(config: Config) -> Config:
    """Pin all the Hub's models that an evaluation names to their commits, as `with_commits` does."""
    assert config.evaluate

    def pinned(name: str) -> str:
        repository, _, revision = name.partition("@")
        if Path(name).is_absolute() or Path(name).is_dir() or name.startswith((GENERATED, TO_BE_TRAINED)):
            return name
        # Whoever needs the model then says what is wrong, and names its arm or suite.
        with suppress(BadInput):
            folder = model_folder(repository, revision or None, trust_remote_code=False, weights=False)
            return f"{repository}@{folder.name}"
        return name

    arms, prm = config.evaluate.arms.values(), config.evaluate.train_prm
    if any(not (arm.model or arm.run) for arm in arms) or (prm and not prm.model):
        config = with_model(config, pinned(f"{config.model}@{config.revision}" if config.revision else config.model))
    return config.model_copy(update={"evaluate": with_marked(config.evaluate, MODEL, pinned)})


def with_folders(job: AnyJob) -> AnyJob:
    """Name the job's reward models by their folders, since a worker downloads nothing."""
    changes = {}
    if isinstance(job, IntakeJob | RolloutJob):
        changes["config"] = _renamed(job.config, lambda part, folder: str(folder))
    return cast(AnyJob, job.model_copy(update=changes))


def _renamed(config: Spec, name_of: Callable[[RewardPart, Path], str]) -> Spec:
    def renamed(part: RewardPart) -> RewardPart:
        return part.model_copy(update={"model": name_of(part, reward_model_folder(part, config))})

    models = existing_models(config)
    return config.model_copy(update={"reward": [renamed(part) if part in models else part for part in config.reward]})


def _folder(name: str, trust_remote_code: bool) -> Path:
    if Path(name).is_absolute() or Path(name).is_dir():
        return model_folder(name, None, trust_remote_code=trust_remote_code)
    repository, _, revision = name.partition("@")
    if (known := _downloaded.get((repository, revision, trust_remote_code))) and known.is_dir():
        return known
    folder = model_folder(repository, revision or None, trust_remote_code=trust_remote_code)
    # The Hub's folder is named by its commit, which unlike a branch need not be asked for again.
    _downloaded[repository, folder.name, trust_remote_code] = folder
    return folder


def score_model_folders(config: Config) -> list[str]:
    """Return the folders of all score models that the config names on this machine."""
    names = [named_critic(config), *(part.model for part in config.reward)]
    if config.evaluate:
        names += [arm.prm.model if arm.prm else arm.reward_model for arm in config.evaluate.arms.values()]
        names += [part.model for suite in config.evaluate.suites.values() for part in suite.reward or ()]
    return [name for name in names if name and Path(name).is_absolute()]


def critic_for(config: Config, start: Checkpoint, say: Callable[[str], None]) -> Critic | None:
    """Return the critic that a round starts from, which is the checkpoint's if it has one. Only PPO has any."""
    if config.train.algorithm != "ppo":
        return None
    if start.critic:
        return start.critic
    folder = None
    if (name := config.train.ppo.critic) is None:
        folder = _reward_model(config, start.model, say)
    elif name != NEW_CRITIC:
        folder = _named_critic(config, name, start.model)
    return Critic(model=folder) if folder else Critic(model=start.model, is_language_model=True)


def _reward_model(config: Config, policy: Path, say: Callable[[str], None]) -> Path | None:
    """Return the first reward model that is trained on and can serve as the critic."""
    obstacles = []
    for part in existing_models(config):
        if part.weight > 0 and not part.score_only:
            folder = reward_model_folder(part, config)
            why = why_inputs_differ(folder, policy) if find_head(folder).reads_each_token else "it is an encoder"
            if not why:
                say(f"The critic starts as the reward model {part.model}.")
                return folder
            obstacles.append(f"The reward model {part.model} cannot give a value for each token, because {why}.")
    if obstacles:
        say(" ".join([*obstacles, f"{_NEW_HEAD}."]))
    else:
        say(f"{_NEW_HEAD}, since no reward model is trained on and train.ppo.critic is unset.")
    return None


def _named_critic(config: Config, name: str, policy: Path) -> Path:
    folder = critic_folder(name, config)
    if why := why_inputs_differ(folder, policy):
        raise BadInput(
            f"train.ppo.critic: {name} cannot give a value for each of the policy's tokens, because {why}. Name a "
            f"score model that was trained from the policy's model, or `{NEW_CRITIC}` for a new head on the policy."
        )
    return folder


def find_verifier(arm: ArmConfig, config: Config) -> Verifier | None:
    if arm.reward_model:
        folder = find_score_model(arm.reward_model, "reward_model", trust_remote_code=config.trust_remote_code)
        return Verifier(checkpoint=Checkpoint(model=folder))
    if arm.prm and arm.prm.model:
        found = find_model(with_model(config, arm.prm.model))
        if not found.adapter:
            _require_classifier(found.model, arm.prm.good_label or 0)
        return process_verifier(arm.prm, found)
    return None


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


def _require_classifier(folder: Path, good_label: int) -> None:
    """The worker would find out too, but only after the candidates have been generated."""
    settings = json.loads((folder / "config.json").read_bytes())
    if (kinds := settings.get("architectures")) and not any(kind.endswith("Classification") for kind in kinds):
        raise BadInput(f"prm.model: {folder} holds a {kinds[0]}, and no classifier of tokens or sequences.")
    if good_label >= (labels := len(settings.get("id2label", range(2)))) > 1:
        raise BadInput(f"prm.good_label is {good_label}, but the model has {labels} labels.")
