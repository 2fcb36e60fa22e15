"""The one place where samples become token ids and token ids become text, for the trainer and every engine."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from filterloop.config.task import PLACEHOLDER, PromptConfig
from filterloop.errors import BadInput
from filterloop.records.samples import Message, Sample


class PromptCodec:
    def __init__(self, model: Path, settings: PromptConfig, *, trust_remote_code: bool) -> None:
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
        except (OSError, ValueError) as error:
            raise BadInput(f"Cannot load the tokenizer in {model}: {error}") from error
        self.stop_strings = settings.stop
        self._settings = settings
        has_template = bool(settings.chat_template or self.tokenizer.chat_template)
        if settings.chat is True and not has_template:
            raise BadInput("prompt.chat is true, but the model has no chat template. Give prompt.chat_template.")
        self._uses_template = has_template and settings.chat is not False
        config = _read_json(model / "config.json")
        config = config | (config.get("text_config") or {})
        self.context_tokens: int | None = config.get("max_position_embeddings") or config.get("n_positions")
        # Chat models often name their end-of-turn token in just one of these places.
        generation = _read_json(model / "generation_config.json")
        ends = (self.tokenizer.eos_token_id, config.get("eos_token_id"), generation.get("eos_token_id"))
        self.end_tokens = {token for end in ends if end is not None for token in (end if type(end) is list else [end])}
        # A token holds at least one byte; one more on each side lets the cut fall inside a character.
        self._stop_window = max((len(stop.encode()) + 2 for stop in settings.stop), default=0)

    def render(self, sample: Sample) -> str:
        """Raises ValueError, with the reason, for a sample that does not fit the templates."""
        messages = self._messages(sample)
        if not self._uses_template:
            return "\n\n".join(message["content"] for message in messages)
        arguments = {"add_generation_prompt": True, **self._settings.chat_template_args}
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, chat_template=self._settings.chat_template, tokenize=False, **arguments
            )
        except Exception as error:
            raise ValueError(f"the chat template refuses it ({error})") from error
        return text

    def encode(self, sample: Sample) -> list[int]:
        # A chat template writes its own beginning-of-sequence token.
        token_ids: list[int] = self.tokenizer.encode(self.render(sample), add_special_tokens=not self._uses_template)
        return token_ids

    def has_ended(self, token_ids: Sequence[int]) -> bool:
        """Whether the last token ends the completion."""
        if token_ids[-1] in self.end_tokens:
            return True
        tail = self._text(token_ids[-self._stop_window :]) if self.stop_strings else ""
        return any(stop in tail for stop in self.stop_strings)

    def decode(self, token_ids: Sequence[int]) -> str:
        """A completion's text, up to the end of its first stop string."""
        text = self._text(token_ids[:-1] if token_ids[-1] in self.end_tokens else token_ids)
        return text[: min((text.index(stop) + len(stop) for stop in self.stop_strings if stop in text), default=None)]

    def _text(self, token_ids: Sequence[int]) -> str:
        text: str = self.tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text

    def _messages(self, sample: Sample) -> list[Message]:
        messages = [dict(message) for message in sample.messages]
        last = next(message for message in reversed(messages) if message["role"] == "user")

        def fill(placeholder: re.Match[str]) -> str:
            if placeholder[1] == "prompt":
                return str(last["content"])
            column = placeholder[1].removeprefix("row.")
            if sample.columns.get(column) is None:
                raise ValueError(f"prompt.template uses the column {column!r}, which the row lacks")
            return str(sample.columns[column])

        last["content"] = PLACEHOLDER.sub(fill, self._settings.template)
        if self._settings.system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._settings.system})
        return messages


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}
