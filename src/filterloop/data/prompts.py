"""The one place where samples become token ids and token ids become text, for the trainer and every engine."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from transformers import AutoTokenizer

from filterloop.config.task import PromptConfig
from filterloop.data.templates import templated_messages
from filterloop.errors import BadInput
from filterloop.kernels.truncation import cut_out
from filterloop.media.models import family_of
from filterloop.records.jobs import IntakeJob, RolloutJob
from filterloop.records.prompts import Prompt
from filterloop.records.samples import Sample

if TYPE_CHECKING:
    from filterloop.media.vision import Vision


class PromptCodec:
    def __init__(
        self, model: Path, settings: PromptConfig, *, trust_remote_code: bool, vision: "Vision | None" = None
    ) -> None:
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
        except (OSError, ValueError) as error:
            raise BadInput(f"Cannot load the tokenizer in {model}: {error}") from error
        self.stop_strings = settings.stop
        self._settings = settings
        self.vision = vision
        self._chat_template = settings.chat_template or (vision.processor.chat_template if vision else None)
        has_template = bool(self._chat_template or self.tokenizer.chat_template)
        if settings.chat is True and not has_template:
            raise BadInput("prompt.chat is true, but the model has no chat template. Give prompt.chat_template.")
        self.uses_template = has_template and settings.chat is not False
        config = _read_json(model / "config.json")
        config = config | (config.get("text_config") or {})
        self.context_tokens: int | None = config.get("max_position_embeddings") or config.get("n_positions")
        # Chat models often name their end-of-turn token in just one of these places.
        generation = _read_json(model / "generation_config.json")
        ends = (self.tokenizer.eos_token_id, config.get("eos_token_id"), generation.get("eos_token_id"))
        self.end_tokens = {token for end in ends if end is not None for token in (end if type(end) is list else [end])}
        # Fed back in, one of these would stand for a picture that is not there.
        self.end_tokens |= vision.media_tokens if vision else set()
        # A token holds at least one byte; one more on each side lets the cut fall inside a character.
        self._stop_window = max((len(stop.encode()) + 2 for stop in settings.stop), default=0)

    @classmethod
    def for_job(cls, job: IntakeJob | RolloutJob) -> Self:
        vision = None
        if family_of(job.tokenizer):
            from filterloop.media.families import load_vision

            vision = load_vision(job.tokenizer, job.config, job.media)
        return cls(job.tokenizer, job.config.prompt, trust_remote_code=job.config.trust_remote_code, vision=vision)

    def render(self, sample: Sample, reply: str | None = None) -> str:
        """Raises ValueError, with the reason, for a sample that does not fit the templates."""
        messages = templated_messages(sample, self._settings)
        if reply is not None:
            messages.append({"role": "assistant", "content": reply})
        if not self.uses_template:
            if sample.media:
                raise ValueError("without a chat template its media have no place; give prompt.chat_template")
            return "\n\n".join(message["content"] for message in messages)
        if self.vision:
            messages = self.vision.messages(messages, sample.media)
        arguments = {"add_generation_prompt": True, **self._settings.chat_template_args}
        if reply is not None:
            arguments["add_generation_prompt"] = False
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, chat_template=self._chat_template, tokenize=False, **arguments
            )
        except Exception as error:
            raise ValueError(f"the chat template refuses it ({error})") from error
        return text

    def prompt(self, sample: Sample) -> Prompt:
        """Raises ValueError, as `render` does. No medium is opened."""
        # A chat template writes its own beginning-of-sequence token.
        tokens = self.tokenizer.encode(self.render(sample), add_special_tokens=not self.uses_template)
        return self._cut(Prompt(*self.vision.expand(tokens, sample.media)) if self.vision else Prompt(tokens))

    def encode(self, sample: Sample) -> list[int]:
        return self.prompt(sample).tokens

    def save(self, folder: Path) -> None:
        """All that a checkpoint needs beside its weights."""
        self.tokenizer.save_pretrained(folder)
        if self.vision:
            self.vision.processor.save_pretrained(folder)

    def has_ended(self, token_ids: Sequence[int]) -> bool:
        """Whether the last token ends the completion."""
        if token_ids[-1] in self.end_tokens:
            return True
        tail = self._text(token_ids[-self._stop_window :]) if self.stop_strings else ""
        return any(stop in tail for stop in self.stop_strings)

    def decode(self, token_ids: Sequence[int]) -> str:
        """A completion's text, up to the end of its first stop string."""
        return self.cut_at_stop(self._text(token_ids[:-1] if token_ids[-1] in self.end_tokens else token_ids))

    def cut_at_stop(self, text: str) -> str:
        return text[: min((text.index(stop) + len(stop) for stop in self.stop_strings if stop in text), default=None)]

    def _text(self, token_ids: Sequence[int]) -> str:
        text: str = self.tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text

    def _cut(self, prompt: Prompt) -> Prompt:
        limit, side = self._settings.max_tokens, self._settings.truncation
        if not limit or side in (None, "error") or not (gone := cut_out(len(prompt.tokens), limit, str(side))):
            return prompt
        media = []
        for shown in prompt.media:
            if any(span.start < gone.stop and gone.start < span.stop for span in shown.spans):
                raise ValueError(f"prompt.truncation would cut into its {shown.medium.kind}")
            shifts = (len(gone) * (span.start >= gone.stop) for span in shown.spans)
            spans = (range(span.start - by, span.stop - by) for span, by in zip(shown.spans, shifts, strict=True))
            media.append(replace(shown, spans=tuple(spans)))
        return Prompt(prompt.tokens[: gone.start] + prompt.tokens[gone.stop :], tuple(media), len(gone))


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}
