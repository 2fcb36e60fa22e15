"""Saving a model so that its folder is either whole or not there."""

import shutil
from pathlib import Path

from filterloop.data.prompts import PromptCodec
from filterloop.engines.models import Model
from filterloop.files import flush


def save_whole(model: Model, codec: PromptCodec, folder: Path, **options: object) -> None:
    """`options` are for `save_pretrained`."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        model.save_pretrained(partial, **options)
        codec.save(partial)
        for file in filter(Path.is_file, partial.rglob("*")):
            flush(file)
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
