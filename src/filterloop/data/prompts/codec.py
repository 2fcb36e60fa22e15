"""The one place where samples become token ids and token ids become text, for the trainer and every engine."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Self

from transformers import AutoTokenizer

from filterloop.config.task import PromptConfig
from filterloop.data.prompts.chat_template import END_THINK, THINK, ChatTemplate, TurnFormat, detect_turn_format
from filterloop.data.prompts.model_limits import context_tokens, read_json, text_config
from filterloop.data.prompts.rendering import Renderer, reply_text
from filterloop.errors import BadInput
from filterloop.media.models import family_of
from filterloop.records.jobs import IntakeJob, RolloutJob
from filterloop.records.samples import Message, Prompt, Sample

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
        self._settings = settings
        self.vision = vision
        source = settings.chat_template or (vision.processor.chat_template if vision else None)
        has_template = bool(source or self.tokenizer.chat_template)
        if settings.chat is True and not has_template:
            raise BadInput("prompt.chat is true, but the model has no chat template. Give prompt.chat_template.")
        self.uses_template = has_template and settings.chat is not False
        template = ChatTemplate(self.tokenizer, source, settings.chat_template_args)
        form = detect_turn_format(template) if has_template else TurnFormat()
        self.renderer = Renderer(settings, template if self.uses_template else None, form, vision)
        config, self.context_tokens = text_config(model), context_tokens(model)
        # Chat models often name their end-of-turn token in just one of these places.
        generation = read_json(model / "generation_config.json")
        ends = (self.tokenizer.eos_token_id, config.get("eos_token_id"), generation.get("eos_token_id"))
        self.end_tokens = {token for end in ends for token in _as_list(end)}
        # A base model's configs may name the end of a turn nowhere.
        added = self.tokenizer.get_added_vocab()
        self.turn_end_tokens: list[int] = [added[end] for end in form.ends if end in added]
        self.end_tokens |= set(self.turn_end_tokens)
        # A generated media token would stand for a picture that is not there, so it ends the completion.
        self.end_tokens |= vision.media_tokens if vision else set()
        self._spelled_ends = [end for end in form.ends if end not in added and self.uses_template]
        self.end_turns_at([])
        padding = self.tokenizer.pad_token
        self._padding = None if any(str(padding) in stop for stop in settings.stop) else added.get(padding)
        self._before_end = next(
            (form.closing.partition(end)[0] for end in form.ends if end in form.closing), ""
        ).strip()

    @classmethod
    def for_job(cls, job: IntakeJob | RolloutJob) -> Self:
        vision = None
        if family_of(job.tokenizer):
            from filterloop.media.families import load_vision

            vision = load_vision(job.tokenizer, job.config, job.media)
        return cls(job.tokenizer, job.config.prompt, trust_remote_code=job.config.trust_remote_code, vision=vision)

    def end_turns_at(self, texts: Sequence[str]) -> None:
        """Let these texts end a turn too. Unlike the user's stop strings, they are no part of its text."""
        self._spelled_ends += texts
        self.stop_strings = [*self._settings.stop, *self._spelled_ends]
        # A token holds at least one byte; one more on each side lets the cut fall inside a character.
        self._stop_window = max((len(stop.encode()) + 2 for stop in self.stop_strings), default=0)
        self._may_stop = cache(self._could_end_a_stop_string)

    def render(self, sample: Sample, reply: str | Message | None = None) -> str:
        """Raise ValueError, with the reason, for a sample that does not fit the templates."""
        return self.renderer.prompt(sample).text + ("" if reply is None else reply_text(self.renderer, sample, reply))

    def prompt(self, sample: Sample) -> Prompt:
        """Raise ValueError, as `render` does. No medium is opened."""
        rendered, bos = self.renderer.prompt(sample), self.tokenizer.bos_token_id
        # A chat template writes its own beginning-of-sequence token.
        tokens = self.tokenizer.encode(rendered.text, add_special_tokens=not self.uses_template)
        while tokens[:2] == [bos, bos]:
            del tokens[0]
        prompt = Prompt(*self.vision.expand(tokens, sample.media)) if self.vision else Prompt(tokens)
        return self._cut(replace(prompt, opening=self.tagged_opening(rendered.opening), remark=rendered.remark))

    def tagged_opening(self, opening: str) -> str:
        opening = self.renderer.form.retagged(opening)
        # Some templates switch reasoning off by closing it without having opened it.
        return THINK + opening if opening.startswith(END_THINK) else opening

    def encode(self, sample: Sample) -> list[int]:
        return self.prompt(sample).tokens

    def save(self, folder: Path) -> None:
        """Save the tokenizer, the processor and the end-of-turn tokens beside a checkpoint's weights."""
        self.tokenizer.save_pretrained(folder)
        if self.vision:
            self.vision.processor.save_pretrained(folder)
        # A base model that has learnt to end its turns would otherwise run on past them in other programs.
        generation = read_json(file := folder / "generation_config.json")
        known = _as_list(generation.get("eos_token_id"))
        if known and self.uses_template and (missing := [end for end in self.turn_end_tokens if end not in known]):
            file.write_text(json.dumps(generation | {"eos_token_id": known + missing}, indent=2))

    def has_ended(self, token_ids: Sequence[int]) -> bool:
        """Whether the last token ends the completion."""
        if token_ids[-1] in self.end_tokens:
            return True
        if not (self.stop_strings and self._may_stop(token_ids[-1])):
            return False
        tail = self._text(token_ids[-self._stop_window :])
        return any(stop in tail for stop in self.stop_strings)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Decode a completion, keeping special tokens other than padding and the end of the turn."""
        return self.cut_at_stop(self._text(token_ids[:-1] if token_ids[-1] in self.end_tokens else token_ids))[0]

    def cut_at_stop(self, text: str, end_texts: Sequence[str] = ()) -> tuple[str, bool]:
        """Cut the text before the turn's end or after its first stop string, and say whether it found either."""
        ends = self._spelled_ends + list(end_texts)
        found = [(text.index(end) + len(end), text.index(end)) for end in ends if end in text]
        found += [(text.index(stop) + len(stop),) * 2 for stop in self._settings.stop if stop in text]
        text = text[: min(found)[1]] if found else text
        return text.removesuffix(self._before_end), bool(found)

    def lost_space(self, token_ids: Sequence[int]) -> str:
        """SentencePiece drops the space that a text starts with, which would join a completion to its prefill."""
        first = list(token_ids[:1])
        return " " if first and self._text(first * 2) == " ".join([self._text(first)] * 2) else ""

    def _could_end_a_stop_string(self, token: int) -> bool:
        """Most tokens cannot end a stop string, which saves decoding the completion's tail after each one."""
        text = self._text([token, token])
        return "\ufffd" in text or any(stop[-1] in text for stop in self.stop_strings)

    def _text(self, token_ids: Sequence[int]) -> str:
        tokens = [token for token in token_ids if token != self._padding]
        text: str = self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return text

    def _cut(self, prompt: Prompt) -> Prompt:
        limit, side = self._settings.max_tokens, self._settings.truncation
        if not limit or side in (None, "error") or not (gone := truncated_range(len(prompt.tokens), limit, str(side))):
            return prompt
        media = []
        for shown in prompt.media:
            if any(span.start < gone.stop and gone.start < span.stop for span in shown.spans):
                raise ValueError(f"prompt.truncation would cut into its {shown.medium.kind}")
            shifts = (len(gone) if span.start >= gone.stop else 0 for span in shown.spans)
            spans = (range(span.start - by, span.stop - by) for span, by in zip(shown.spans, shifts, strict=True))
            media.append(replace(shown, spans=tuple(spans)))
        tokens = prompt.tokens[: gone.start] + prompt.tokens[gone.stop :]
        opening = prompt.opening if gone.stop < len(prompt.tokens) else ""
        return replace(prompt, tokens=tokens, media=tuple(media), tokens_cut=len(gone), opening=opening)


def truncated_range(length: int, limit: int, side: str) -> range:
    """Return the token positions to drop so that at most `limit` stay, as verl's `truncation` does."""
    excess = max(0, length - limit)
    start = {"left": 0, "middle": limit // 2, "right": limit}[side]
    return range(start, start + excess)


def _as_list(tokens: int | list[int] | None) -> list[int]:
    return tokens if isinstance(tokens, list) else [] if tokens is None else [tokens]
