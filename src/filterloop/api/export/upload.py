"""Uploading an exported model to the Hugging Face Hub, with nothing in it that tells of this machine or its user."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from filterloop.data.io.hub import with_hub_retries
from filterloop.data.prompts.model_limits import read_json
from filterloop.errors import BadInput, FilterloopError, RetryableError
from filterloop.files import write_text
from filterloop.privacy import redact, secrets_in_setting

_WEIGHTS = r"(adapter_|pytorch_)?model(-\d+-of-\d+|\.safetensors-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
_VOCABULARY = r"(tokenizer|tekken|vocab)\.json|(vocab|merges)\.txt|.*\.(model|tiktoken)"
_SETTINGS = r"(.*_)?config\.json|(special_tokens_map|added_tokens|chat_template)\.json"
_TEXTS = r".*\.jinja|README\.md|(?i:licen[cs]e|notice)\b.*"
# An earlier upload's weights would be loaded in place of the new ones, or on top of them.
_REPLACED = re.compile(rf"{_WEIGHTS}|(adapter_)?config\.json")
_NAMES_A_PATH = re.compile(r".*(path|file|dir|folder)")


@dataclass(frozen=True)
class HubRepo:
    name: str
    public: bool

    def require_usable(self) -> None:
        """Raise BadInput now for what would stop the upload later. This changes nothing on the Hub."""
        try:
            validate_repo_id(self.name)
        except HFValidationError as error:
            raise BadInput(f"--push-to-hub: {error}") from None
        if "/" not in self.name:
            raise BadInput("--push-to-hub: name the repository as OWNER/NAME.")
        if not get_token():
            raise BadInput("--push-to-hub needs a token with write access. Set HF_TOKEN, or run `hf auth login`.")
        with self._explaining_faults():
            with_hub_retries(self.name, self._checked_info)

    def upload(self, folder: Path, files: list[Path]) -> tuple[str, bool]:
        """Commit these files of the folder. Return the repository's address, and whether it is private."""
        api, names = HfApi(), {file.relative_to(folder).as_posix(): file for file in files}

        def attempt() -> tuple[str, bool]:
            url = api.create_repo(self.name, private=not self.public, exist_ok=True)
            info = self._checked_info()
            there = {file.rfilename for file in (info.siblings if info else None) or ()}
            changes: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationDelete(name) for name in sorted(there - names.keys()) if _REPLACED.fullmatch(name)),
                *(CommitOperationAdd(name, file) for name, file in names.items()),
            ]
            api.create_commit(self.name, changes, commit_message="Upload a model trained with filterloop")
            return str(url), bool(info.private) if info else not self.public

        with self._explaining_faults():
            return with_hub_retries(self.name, attempt)

    def _checked_info(self) -> ModelInfo | None:
        """Asking to create a private repository leaves an existing public one as it is."""
        try:
            info = HfApi().model_info(self.name)
        except RepositoryNotFoundError:
            return None
        if not (info.private or self.public):
            raise BadInput(f"--push-to-hub: {self.name} is there already, and public. Add --public, or name another.")
        return info

    @contextmanager
    def _explaining_faults(self) -> Iterator[None]:
        try:
            yield
        except RetryableError as error:
            raise RetryableError(
                f"The Hugging Face Hub is busy or cannot be reached, so {self.name} was not uploaded. Try again later."
            ) from error
        except FilterloopError:
            raise
        except HfHubHTTPError as error:
            cause = error.server_message or f"status {error.response.status_code}"
            raise BadInput(
                f"--push-to-hub: the Hub has refused {self.name} ({cause}). The token needs write access to its owner."
            ) from error
        except Exception as error:  # Each of the library's ways to transfer a file has errors of its own.
            raise FilterloopError(f"The upload to {self.name} has failed: {error}") from error


def shareable_files(folder: Path, local: Iterable[Path], *, with_code: bool) -> tuple[list[Path], list[Path]]:
    """Return the model's own files, and the others that came from its folder. Paths are taken out of its settings.

    Raise BadInput for a file that still holds a secret, a home folder or one of the `local` folders.
    """
    known = "|".join([_WEIGHTS, _VOCABULARY, _SETTINGS, _TEXTS, *([r".*\.py"] if with_code else [])])
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    own = [file for file in files if re.fullmatch(known, file.name)]
    folders = [r"/(home|Users)/", *(re.escape(f"{path}/") for path in (Path.home(), *local) if path.name)]
    local_path = re.compile(rf"(?<![\w.-])({'|'.join(folders)})")
    for file in own:
        if re.fullmatch(_SETTINGS, file.name):
            _remove_paths(file)
        text = "" if re.fullmatch(_VOCABULARY, file.name) else _text_in(file)
        has_secret = redact(text) != text or secrets_in_setting("", text, may_guess=False)
        if has_secret or local_path.search(text):
            found = "a secret" if has_secret else "a path of this machine"
            raise BadInput(
                f"--push-to-hub: {file.name} holds {found}, so nothing was uploaded. Export without the option, "
                "take that out, and upload the folder with `hf upload`."
            )
    return own, [file for file in files if file not in own]


def _remove_paths(file: Path) -> None:
    """Libraries note where they have loaded a file from, and do not need that to load it again."""
    settings = read_json(file)
    if (kept := _without_paths(settings)) != settings:
        write_text(file, json.dumps(kept, indent=2))


def _without_paths(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {
        name: _without_paths(value)
        for name, value in settings.items()
        if not (_NAMES_A_PATH.fullmatch(name) and isinstance(value, str) and value.startswith(("/", ".", "~")))
    }


def _text_in(file: Path) -> str:
    """Of weights, only a safetensors file's header is text."""
    with file.open("rb") as opened:
        size = {".safetensors": int.from_bytes(opened.read(8), "little"), ".bin": 0}.get(file.suffix)
        opened.seek(0 if size is None else 8)
        return opened.read(size and min(size, file.stat().st_size)).decode(errors="replace")
