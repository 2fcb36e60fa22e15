"""Checking that what leaves the store is what the run made and scored."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from filterloop.errors import BadInput
from filterloop.files.hashing import refresh_digest
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.summary import RunSummary
from filterloop.store.adapters import base_of
from filterloop.store.digests import MODEL_SUFFIXES, Digests
from filterloop.store.home import Home
from filterloop.store.manifest import find_damage_in, stage_holding
from filterloop.store.model_copies import is_from_the_hub


def checkpoint_in(folder: Path, summary: RunSummary) -> Checkpoint:
    """Return the checkpoint in `folder`, with its base model if it is an adapter."""
    # A user's adapter may know its base by a name on the Hub.
    base = summary.starting_model[0] if summary.starting_model[1:] == [str(folder)] else base_of(folder)
    return Checkpoint(model=Path(base), adapter=folder) if base else Checkpoint(model=folder)


def require_intact(home: Home, summary: RunSummary, paths: Iterable[Path]) -> None:
    """Read every byte of these files or model folders of stages. Other paths are passed over."""
    for path in paths:
        if not (stage := stage_holding(path)):
            continue
        if damage := find_damage_in(stage, path, _refreshed_digests(home, path), MODEL_SUFFIXES):
            raise BadInput(
                f"The stage in {stage} is not as run {summary.run} left it: {damage}. Put it back as it was, or let "
                f"`filterloop resume {summary.run}` compute it again."
            )


def require_same_model(home: Home, summary: RunSummary, checkpoint: Checkpoint) -> None:
    """Raise BadInput if the checkpoint's files, or its base model's, have changed since the run used them."""
    maker = stage_holding(checkpoint.folder)
    require_intact(home, summary, filter(None, [checkpoint.adapter, checkpoint.model, maker and maker / "key.json"]))
    if maker and stage_holding(checkpoint.model):
        return
    # Each key names the starting model's whole folder as its tokenizer, and with any adapter as its weights.
    keys = list(_key_inputs([maker] if maker else (Path(stage.path) for stage in summary.stages if stage.path)))
    digests = _refreshed_digests(home, checkpoint.model, checkpoint.folder)
    bases = {inputs["tokenizer"] for inputs in keys if "tokenizer" in inputs}
    base = digests.model(checkpoint.model)
    if bases - {base} and not _is_whole_hub_snapshot(checkpoint.model, digests):
        role = "the base of its adapter" if checkpoint.adapter else "its best model"
        raise BadInput(
            f"The files in {checkpoint.model} have changed since run {summary.run} used them, and that is {role}. "
            "Put them back as they were, or run again on the new ones."
        )
    scored = [inputs["weights"] for inputs in keys if "weights" in inputs]
    is_users_adapter = checkpoint.adapter and not maker and bases == {base}
    if is_users_adapter and scored and digests.weights(checkpoint) not in scored:
        raise BadInput(
            f"The adapter in {checkpoint.adapter} has changed since run {summary.run} used it. "
            "Put it back as it was, or run again on the new one."
        )


def _refreshed_digests(home: Home, *paths: Path) -> Digests:
    """Reread the files, since a cached digest misses damage that leaves their times alone. A resume sees it too."""
    for path in dict.fromkeys(paths):
        for file in filter(Path.is_file, (path, *path.glob("*"), *path.glob("additional_chat_templates/*"))):
            refresh_digest(file, home.folder / "digests")
    return Digests(home)


def _key_inputs(stages: Iterable[Path]) -> Iterator[dict[str, Any]]:
    """Yield the key inputs of the stages that `gc` has left."""
    for stage in stages:
        with suppress(FileNotFoundError):
            yield json.loads((stage / "key.json").read_bytes())["inputs"]


def _is_whole_hub_snapshot(folder: Path, digests: Digests) -> bool:
    """Other programs may add a commit's other files to it. The Hub's cache names each weight file by its digest."""
    weights = [file for file in folder.iterdir() if file.suffix in (".safetensors", ".bin")]
    return is_from_the_hub(folder) and all(digests.file(file) == file.resolve().name for file in weights)
