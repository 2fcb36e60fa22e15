"""Finding a score model's head among its files, without torch."""

import json
import pickletools
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from filterloop.errors import BadInput

# These are the heads' names in transformers' decoders, in align-anything, and in transformers' encoders.
_HEAD = re.compile(r"(score|score_head|classifier(\.out_proj)?)\.weight")


@dataclass(frozen=True)
class Head:
    name: str
    files: dict[str, Path]
    """The file of the head's weight and of any bias, by the tensor's full name."""

    @property
    def reads_each_token(self) -> bool:
        """An encoder's head reads a whole text at once, so it can be a reward but not a critic."""
        return not self.name.startswith("classifier")


def find_head(folder: Path, *, for_critic: bool = False) -> Head:
    """Raise BadInput unless the folder holds a model with a trained head that gives one number."""
    if not (folder / "config.json").is_file():
        is_adapter = (folder / "adapter_config.json").is_file()
        advice = "Merge the adapter into its model first." if is_adapter else "Name a transformers model's folder."
        raise BadInput(f"{folder} holds no config.json. {advice}")
    files = {name: file for file in _weight_files(folder) for name in _names_in(file)}
    name = next((found[1] for found in map(_HEAD.fullmatch, sorted(files, reverse=True)) if found), None)
    if name is None:
        raise BadInput(
            f"{folder} has no score head: its weights hold neither score.weight nor score_head.weight, so its scores "
            "would be random. Name a trained reward model, not the language model that it was trained from."
        )
    head = Head(name, {key: files[key] for key in (f"{name}.weight", f"{name}.bias") if key in files})
    if (file := files[f"{name}.weight"]).suffix == ".safetensors":
        with safe_open(file, "np") as tensors:
            require_one_output(folder, tensors.get_slice(f"{name}.weight").get_shape()[0])
    if for_critic and not head.reads_each_token:
        raise BadInput(f"{folder} scores only whole texts, and a critic needs a value for each token.")
    return head


def require_one_output(folder: Path, outputs: int) -> None:
    if outputs != 1:
        raise BadInput(f"{folder} is a classifier with {outputs} labels. A score model has one.")


def _weight_files(folder: Path) -> list[Path]:
    """Return the weight files that transformers would read."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            try:
                return [folder / shard for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
            except (ValueError, KeyError) as error:
                raise BadInput(f"{index} does not list the model's files. Copy the model again.") from error
    raise BadInput(f"{folder} holds no weights: neither model.safetensors nor pytorch_model.bin.")


def _names_in(file: Path) -> list[str]:
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "np") as tensors:
                return list(tensors.keys())
        with zipfile.ZipFile(file) as archive:
            [index] = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            # The pickle is only listed, never run.
            return [value for _, value, _ in pickletools.genops(archive.read(index)) if isinstance(value, str)]
    except (OSError, ValueError, SafetensorError, zipfile.BadZipFile) as error:
        raise BadInput(f"Cannot read the weights in {file} ({error}). Copy the model again.") from error
