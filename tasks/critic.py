"""Where PPO's critic comes from."""

from collections.abc import Callable
from pathlib import Path

from filterloop.config.ppo import NEW_CRITIC
from filterloop.config.schema import Config
from filterloop.engines.score_files import find_head
from filterloop.errors import BadInput
from filterloop.records.checkpoints import Checkpoint, Critic
from filterloop.store.hub import find_model
from filterloop.store.vocabularies import why_inputs_differ

_NEW_HEAD = "The critic starts as the policy's model with a new head"


def critic_for(config: Config, start: Checkpoint, say: Callable[[str], None]) -> Critic | None:
    """What a round's critic starts from: that of the checkpoint, if it has one. None unless the round is PPO's."""
    if config.train.algorithm != "ppo":
        return None
    if start.critic:
        return start.critic
    named, new = config.train.ppo.critic, Critic(model=start.model, is_language_model=True)
    if named == NEW_CRITIC:
        return new
    if named:
        return Critic(model=_named_critic(config, named, start.model))
    say(f"{_NEW_HEAD}, since there is neither a reward model nor train.ppo.critic.")
    return new


def _named_critic(config: Config, name: str, policy: Path) -> Path:
    try:
        folder = find_model(config.model_copy(update={"model": name, "revision": None})).folder
        find_head(folder, for_critic=True)
    except BadInput as error:
        raise BadInput(f"train.ppo.critic: {str(error).removeprefix('model: ')}") from None
    if why := why_inputs_differ(folder, policy):
        raise BadInput(
            f"train.ppo.critic: {name} cannot give a value for each of the policy's tokens, because {why}. Name a "
            f"score model that was trained from the policy's model, or `{NEW_CRITIC}` for a new head on the policy."
        )
    return folder
