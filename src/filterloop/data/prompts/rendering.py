"""Renders a sample as the prompt's text, and a given reply as the text that follows the prompt."""

import re
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from typing import TYPE_CHECKING, Any

from filterloop.config.task import PLACEHOLDER, PromptConfig
from filterloop.data.formats.fields import value_at
from filterloop.data.prompts.chat_template import MARK, THINK, ChatTemplate, TurnFormat
from filterloop.data.prompts.tool_use import renderable_messages, unlisted_tools, with_calls_as_text
from filterloop.records.samples import Message, Sample, message_text

if TYPE_CHECKING:
    from filterloop.media.vision import Vision

# DeepSeek's bars are U+FF5C.
_CONTROL = r"<[|\uff5c][^<>\s]+>|<[^<>\s]+\|>|<(?:start|end)_of_turn>|\[/?INST\]"
# GLM's prompts start with [gMASK].
_STARTS_WITH_MARK = re.compile(rf"{MARK}|\[\w+\]<")

_STAND_IN = "PREFILLx"
_FOREIGN = "prompts are already in another model's chat template, and are shown as they are"


@dataclass(frozen=True)
class Rendered:
    text: str
    opening: str
    """The end of the text that belongs to the assistant's turn, in the template's own marks."""
    is_pretemplated: bool = False
    remark: str | None = None


@dataclass(frozen=True)
class Pretemplated:
    text: str
    opening: str
    """The text after the last assistant header."""
    question: slice | None
    """The span of the last user message. It is None for another model's template, whose turns are not known."""


@dataclass(frozen=True)
class Renderer:
    """Its methods raise ValueError, with the reason, for a sample that does not fit the templates."""

    settings: PromptConfig
    template: ChatTemplate | None
    """Without a chat template, messages are joined as plain text."""
    form: TurnFormat
    vision: "Vision | None"

    def prompt(self, sample: Sample) -> Rendered:
        messages, tools = self.messages(sample)
        prefill = message_text(messages.pop()) if has_prefill(sample) else ""
        if given := self._pretemplated(sample, messages, tools):
            remark = _FOREIGN if self.template and not given.question else None
            bos = self.template.tokenizer.bos_token if self.template and self.form.writes_bos else ""
            text = given.text if bos in given.text else bos + given.text
            return Rendered(text + prefill, given.opening + prefill, is_pretemplated=True, remark=remark)
        if not self.template:
            text = self._joined(sample, messages, tools) + (f"\n\n{prefill}" if prefill else "")
            # A closed block at the end of plain text is the question's, as in "reason inside <think></think>".
            begun = self.form.opening_of(text)
            return Rendered(text, prefill or (begun if self.form.is_reasoning(begun) else ""))
        if prefill:
            return self._continued(sample, messages, tools, prefill)
        text = self.template.prompt(self._shown(sample, messages, tools), tools)
        return Rendered(text, self.form.opening_of(text))

    def dialogue(self, sample: Sample, reply: Message) -> str:
        """Render the sample with the reply as its closed last turn."""
        assert self.template
        messages, tools = self.messages(sample)
        return self.template.dialogue(self._shown(sample, [*messages, reply], tools), tools)

    def messages(self, sample: Sample) -> tuple[list[Message], list[Message] | None]:
        """Return the messages and the tools for a chat template, here or on a server."""
        messages = templated_messages(sample, self.settings)
        if has_prefill(sample) and messages[-1].get("tool_calls"):
            raise ValueError("it ends with a tool call that has no result, which the model cannot continue")
        return messages, None if "{row.tools}" in self.settings.template else unlisted_tools(sample.tools, messages)

    def _shown(self, sample: Sample, messages: list[Message], tools: list[Message] | None) -> list[Message]:
        assert self.template
        template = self.template

        def with_media(some: list[Message]) -> list[Message]:
            return self.vision.messages(some, sample.media) if self.vision else some

        return with_media(
            renderable_messages(messages, tools, lambda some, offered: template.dialogue(with_media(some), offered))
        )

    def _joined(self, sample: Sample, messages: list[Message], tools: list[Message] | None) -> str:
        if sample.media or tools:
            cure = "give prompt.chat_template" if sample.media else "put {row.tools} in prompt.template"
            raise ValueError(
                f"without a chat template its {'media' if sample.media else 'tools'} have no place; {cure}"
            )
        return "\n\n".join(message_text(with_calls_as_text(message)) for message in messages)

    def _continued(
        self, sample: Sample, messages: list[Message], tools: list[Message] | None, prefill: str
    ) -> Rendered:
        assert self.template
        form, has_reasoning = self.form, self.form.has_reasoning(prefill)
        # Templates strip or rearrange the reasoning in a message, so they are not shown it.
        last = {"role": "assistant", "content": _STAND_IN if has_reasoning else prefill}
        text = self.template.continued(self._shown(sample, [*messages, last], tools), tools)
        lead = text[: text.rindex(last["content"].strip())]
        begun = form.opening_of(lead.removesuffix(form.answer_start) if form.answer_start else lead)
        if not has_reasoning:
            return Rendered(text, begun + text[len(lead) :])
        lead = lead.removesuffix(form.answer_start).removesuffix(begun)
        # A prefill that only closes its reasoning relies on the template to open it.
        opening = prefill if form.reasoning_start in prefill else form.reasoning_start + prefill
        return Rendered(lead + opening, opening)

    def _pretemplated(
        self, sample: Sample, messages: list[Message], tools: list[Message] | None
    ) -> Pretemplated | None:
        """Find a pre-templated prompt, either in the row's text or in the result of `prompt.template`."""
        *system, asked = messages
        if asked["role"] != "user" or [message["role"] for message in system] not in ([], ["system"]):
            return None
        text = message_text(asked)
        own = message_text(next(message for message in reversed(sample.messages) if message["role"] == "user"))
        given = parse_pretemplated(own, self.form) if own in text and own != text and self.template else None
        if given and not given.question:
            raise ValueError("its prompt is in another model's chat template, where prompt.template has no place")
        if given and (place := given.question):
            question = replace(sample, prompt=own[place], system=None)
            text = (
                own[: place.start] + message_text(templated_messages(question, self.settings)[-1]) + own[place.stop :]
            )
        if not (given := parse_pretemplated(text, self.form)):
            return None
        if sample.media or tools:
            raise ValueError(f"its prompt is already templated, so its {'tools' if tools else 'media'} have no place")
        return self._with_system(given, system[0]) if system else given

    def _with_system(self, given: Pretemplated, system: Message) -> Pretemplated:
        if not self.template:
            return replace(given, text=f"{message_text(system)}\n\n{given.text}")
        if message_text(system) in given.text:
            return given
        if place := given.question:
            asked = {"role": "user", "content": given.text[place]}
            before = given.text[: place.start]
            if "system" in before.lower() and system["content"] == self.settings.system:
                return given  # prompt.system is for samples that have none of their own
            if self.form.header.strip() not in before and "system" not in before.lower():
                text = self.template.prompt([system, asked])
                return replace(given, text=text.removesuffix(self.form.opening_of(text)) + given.opening)
        raise ValueError("its prompt is already templated, and a system message has no place in it")


def reply_text(renderer: Renderer, sample: Sample, reply: str | Message) -> str:
    """Return the text after the prompt for this reply, through the end of the turn. Raise ValueError.

    The reply may be the whole turn, or go on from what the prompt has begun of it.
    """
    message: Message = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
    prompt, form = renderer.prompt(sample), renderer.form
    text = message_text(with_calls_as_text(message))
    if not renderer.template:
        return text.removeprefix(prompt.opening)
    text = form.in_own_marks(text)
    # gpt-oss's template refuses its own marks in a message.
    has_other_marks = form.reasoning_start != THINK and form.has_reasoning(text) and not message.get("tool_calls")
    if not (prompt.is_pretemplated or has_prefill(sample) or has_other_marks):
        # The template decides what stands between its marker and the reply.
        whole = renderer.dialogue(sample, message | {"content": message_text(message).lstrip()})
        rest = whole[len(prompt.text) :]
        if whole.startswith(prompt.text) and _keeps_reasoning(form, text, prompt.opening + rest):
            return rest
        if message.get("tool_calls") and form.header and form.header in whole:
            return _after(form, prompt.opening, whole.rpartition(form.header)[2])
    return _after(form, prompt.opening, text) + form.closing


def has_prefill(sample: Sample) -> bool:
    return bool(sample.messages[-1]["role"] == "assistant")


def without_prefill(sample: Sample) -> Sample:
    return replace(sample, prompt=sample.prompt[:-1]) if sample.prompt and has_prefill(sample) else sample


def templated_messages(sample: Sample, settings: PromptConfig) -> list[Message]:
    """Raise ValueError, with the reason, for a sample that does not fit the template."""
    messages = [dict(message) for message in sample.messages]
    last = next(message for message in reversed(messages) if message["role"] == "user")
    if isinstance(last["content"], str):
        last["content"] = "".join(part["text"] for part in _filled(settings.template, [_text(last["content"])], sample))
    else:
        last["content"] = _joined(_filled(settings.template, last["content"], sample))
    if settings.system is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": settings.system})
    return messages


def _filled(template: str, parts: list[Message], sample: Sample) -> list[Message]:
    """Fill the template. Leading media stay in front, other media stay within {prompt}, and each is shown once."""
    pieces = PLACEHOLDER.split(template)
    if "prompt" in pieces[1::2]:
        filled = list(takewhile(lambda part: not _is_text(part), parts))
        parts = parts[len(filled) :]
    else:
        filled = [part for part in parts if not _is_text(part)]
    for index, piece in enumerate(pieces):
        if index % 2 == 0:
            filled.append(_text(piece))
        elif piece == "prompt":
            filled += parts
            parts = list(filter(_is_text, parts))
        elif (value := value_at(sample.columns, column := piece.removeprefix("row."))) is None:
            raise ValueError(f"prompt.template uses the column {column!r}, which the row lacks")
        else:
            filled.append(_text(value))
    return filled


def _joined(parts: list[Message]) -> list[Message]:
    joined: list[Message] = []
    for is_text, run in groupby((part for part in parts if part.get("text") != ""), _is_text):
        members = list(run)
        joined += [_text("".join(part["text"] for part in members))] if is_text else members
    return joined


def _text(value: Any) -> Message:
    return {"type": "text", "text": str(value)}


def _is_text(part: Message) -> bool:
    return bool(part["type"] == "text")


def parse_pretemplated(text: str, form: TurnFormat) -> Pretemplated | None:
    """Recognise a prompt that a chat template has already been applied to, or return None.

    Such a prompt starts as a template does, has a user's turn, and ends in an open assistant's turn.
    A question that only quotes special tokens does not do all three.
    """
    is_marked = _STARTS_WITH_MARK.match(text.lstrip()) is not None
    header = form.header.strip()
    if form.user_start and header and (is_marked or text.startswith((form.user_start, *form.first_words))):
        asked, found, rest = text.rpartition(header)
        opening = rest.removeprefix(form.header[len(form.header.rstrip()) :])
        # Where turns are marked by plain words, text that follows the last one may as well be about the dialogue.
        may_follow = re.search(MARK, header) or opening.strip() in ("", form.opening.strip(), form.reasoning_start)
        if found and form.user_start in asked and may_follow and _is_open(opening, form):
            return Pretemplated(text, opening, _last_question(asked, form.user_start))
    turns = list(_ANY_ASSISTANT.finditer(text)) if is_marked else []
    if turns and _ANY_USER.search(text, 0, turns[-1].start()):
        opening = text[turns[-1].end() :]
        if _is_open(opening, form) and not re.search(_CONTROL, opening):
            return Pretemplated(text, opening, None)
    return None


def _role(names: str, instruction: str) -> re.Pattern[str]:
    """A role is named within a control token, or right after one."""
    within = rf"<[|\uff5c]\w*(?:{names})\w*[|\uff5c]>"
    after = rf"(?:{_CONTROL})(?:{names})\b(?:<\|(?:end_header_id|im_sep)\|>)?"
    return re.compile(rf"(?:{within}|{after}|{re.escape(instruction)})\n*", re.IGNORECASE)


_ANY_USER, _ANY_ASSISTANT = _role("user", "[INST]"), _role("assistant|model|chatbot", "[/INST]")


def _is_open(turn: str, form: TurnFormat) -> bool:
    return not (turn.rstrip().endswith("?") or any(end in turn for end in form.ends))


def _last_question(asked: str, user_start: str) -> slice:
    """The role's name is a whole word after a mark or a line break, since the question may hold it too."""
    starts = re.finditer(rf"(?:^|(?<=[>\]\n])|(?=[<\[])){re.escape(user_start)}(?:(?<=\W)\s*|\n)", asked)
    return slice(max((start.end() for start in starts), default=0), len(asked.rstrip()))


def _keeps_reasoning(form: TurnFormat, reply: str, turn: str) -> bool:
    """Templates may strip a reply's reasoning, or put a block of their own in front of it."""
    if not form.has_reasoning(reply):
        return True
    start, end = form.reasoning_start, form.reasoning_end
    reasoning = reply.partition(end)[0].rpartition(start)[2].strip()
    has_same_marks = turn.count(end) == reply.count(end) and turn.count(start) in (reply.count(start), 1)
    return reasoning in turn and has_same_marks


def _after(form: TurnFormat, opening: str, reply: str) -> str:
    """Remove the start of the reply that the prompt already holds."""
    if opening.strip() and reply.lstrip().startswith(opening.strip()):
        rest = reply.lstrip().removeprefix(opening.strip())
        return rest.removeprefix(opening[len(opening.rstrip()) :])
    if opening.strip() == form.reasoning_start and not form.has_reasoning(reply):
        return form.reasoning_end + form.answer_start + reply  # The answer must not be read as reasoning.
    return reply
