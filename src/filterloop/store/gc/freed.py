"""Weights that `gc --weights` has freed. They keep their digests, so only a stage that must load them notices."""

from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from filterloop.errors import BadInput
from filterloop.records.checkpoints import Checkpoint
from filterloop.store.manifest import freed_files, stage_holding


def freed_digests(model: Path) -> dict[str, str]:
    """Return the digests, by file name, of the files that have been freed from a model's folder."""
    with suppress(OSError, ValidationError):  # whoever checks the stage reports a damaged manifest
        if stage := stage_holding(model):
            return {file.name: digest for file, digest in freed_files(stage).items() if file.parent == model}
    return {}


def require_weights(checkpoint: Checkpoint, cure: str = "Add `--rerun train` to the run that trained them.") -> None:
    critic = (checkpoint.critic.model, checkpoint.critic.adapter) if checkpoint.critic else ()
    for folder in filter(None, (checkpoint.model, checkpoint.adapter, *critic)):
        if freed_digests(folder):
            raise BadInput(
                f"The weights in {folder} are needed, but `filterloop gc --weights` has freed them, so they must be "
                f"trained again. {cure}"
            )
