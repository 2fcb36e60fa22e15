"""Rewrites preference, SFT and stepwise rows as chat rows. An unusable row raises ValueError, with the reason."""

import json
import re
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from filterloop.data.formats.builtin import is_nextqa, nextqa_row
from filterloop.data.formats.fields import (
    ANSWER_KEYS,
    ID_KEYS,
    PROMPT_KEYS,
    RESPONSE_KEYS,
    SOURCE_KEYS,
    Fields,
    column_name,
    get_field,
    has_column,
)
from filterloop.data.formats.layouts import PROMPT_COLUMNS, ColumnMapping, RoleValues, find_roles
from filterloop.data.formats.messages import as_conversation, is_labelled_bad, read_message
from filterloop.errors import Unusable
from filterloop.records.samples import Message
from filterloop.rewards.answers.options import option_texts

CHOSEN_KEYS = ("chosen", "better_output", "chosen_messages")
REJECTED_KEYS = ("rejected", "worse_output", "rejected_messages")
DIFFERENT_PROMPTS = "its replies answer different prompts"
LABELLED_BAD = "its reply is labelled as a bad one"

# The id is dropped, since it often names the question, which has several pairs.
_REPLACED_KEYS = (*PROMPT_KEYS, *ID_KEYS, "answer", "chosen", "rejected")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TRANSCRIPT = re.compile(r"\s*Human:")
_UP_TO_THE_LAST_MARKER = re.compile(r".*\n\r?\nAssistant:|.*\nAssistant:", re.DOTALL)
_UP_TO_THE_LAST_SPACE = re.compile(r".*\S(?=\s)", re.DOTALL)

_Prompt = str | list[Any] | None

STEP_KEYS = ("completions", "steps")
_LABELS = dict.fromkeys(("true", "1", "1.0", "+"), True) | dict.fromkeys(("false", "0", "0.0", "-", "-1"), False)


def pair_row(row: Fields, mapped: ColumnMapping) -> Fields:
    if not (has_column(row, CHOSEN_KEYS) and has_column(row, REJECTED_KEYS)):
        raise ValueError(f"no chosen and rejected, or better_output and worse_output (its keys: {_keys(row)})")
    # Beside `prompt`, `messages` is often a copy of the chosen conversation.
    roles = find_roles({key: value for key, value in row.items() if column_name(key) != "messages"}, mapped)
    prompt = as_conversation(get_field(row, ("messages",)) if roles.prompt.value is None else roles.prompt.value, row)
    sides = {"chosen": get_field(row, CHOSEN_KEYS), "rejected": get_field(row, REJECTED_KEYS)}
    if isinstance(turns := get_field(row, ("messages",)), list) and turns and _role(turns[-1]) == "user":
        prompt = turns
    one, other = sides.values()
    if isinstance(one, str) and isinstance(other, str) and (prompt is None or _are_transcripts(one, other)):
        if not _are_transcripts(one, other):
            _require_no_prompt_apart(row, one)
        prompt, *parted = _split_common_prompt(one, other)
        sides = dict(zip(sides, parted, strict=True))
    (prompt, chosen), (other_prompt, rejected) = (
        _prompt_and_reply(prompt, side, f"{name} reply") for name, side in sides.items()
    )
    if prompt != other_prompt:
        raise ValueError(DIFFERENT_PROMPTS)
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        raise ValueError("a reply calls a tool, and a pair's replies must be text")
    if chosen.strip() == rejected.strip():
        raise ValueError("its replies are equal")
    response = get_field(row, ("response",))
    # If the two replies were picked from a list of options, that list must not be shown in the prompt.
    options = () if chosen.strip() not in option_texts(roles.options.value) else roles.options.columns
    row = {key: value for key, value in row.items() if column_name(key) not in options}
    answer = response if isinstance(response, str) and response.strip() else chosen
    return _chat_row(row, prompt, roles) | {"answer": answer, "chosen": chosen, "rejected": rejected}


def example_row(row: Fields, mapped: ColumnMapping) -> Fields:
    """The row's answer becomes the SFT target: a text, a message with tool calls, or a pair's chosen reply."""
    if has_column(row, CHOSEN_KEYS):
        pair = pair_row(row, mapped)
        return pair | {"answer": pair["chosen"]}
    row = nextqa_row(row) if is_nextqa(row) else row
    roles, labels = find_roles(row, mapped), row
    prompt, reply = as_conversation(roles.prompt.value, row), get_field(row, RESPONSE_KEYS)
    if isinstance(prompt, list) and prompt and _role(prompt[-1]) == "assistant":
        prompt, reply = None, prompt
    elif reply is None and not has_column(row, (*RESPONSE_KEYS, *ANSWER_KEYS, *roles.answer.columns)):
        raise ValueError(f"no response, completion, output or closing assistant message (its keys: {_keys(row)})")
    elif reply in (None, ""):
        reply = _answer_as_a_reply(row, roles)
        # A `label` that is the answer itself, as in a classification task, is no verdict on it.
        labels = {key: value for key, value in row.items() if column_name(key) not in roles.answer.columns}
    if is_labelled_bad(labels, reply[-1] if isinstance(reply, list) and reply else reply):
        raise ValueError(LABELLED_BAD)
    prompt, response = _prompt_and_reply(prompt, reply, "response")
    return _chat_row(row, prompt, roles) | {"answer": response}


def step_row(row: Fields, mapped: ColumnMapping, separator: str) -> Fields:
    """Rewrite a reply whose steps are labelled, in the form that TRL calls stepwise supervision."""
    steps, labels = _list(get_field(row, STEP_KEYS)), _list(get_field(row, ("labels",)))
    if not steps or not labels:
        raise ValueError(f"no lists of completions and labels (its keys: {_keys(row)})")
    if len(steps) != len(labels):
        raise ValueError("its steps and its labels differ in number")
    if not all(isinstance(step, str) and step.strip() for step in steps):
        raise ValueError("a step is empty, or not text")
    if any(separator in step.strip() for step in steps):
        raise ValueError("a step holds the separator, and so would later be read as two")
    if any(str(label).strip().lower() not in _LABELS for label in labels):
        raise ValueError("a label is neither true nor false")
    read = {"completions": steps, "labels": [_LABELS[str(label).strip().lower()] for label in labels]}
    # The id is dropped, since it often names the question, which has several replies.
    others = {key: value for key, value in row.items() if key.strip().lower() not in (*PROMPT_KEYS, "id", "answer")}
    return others | read | {"prompt": find_roles(row, mapped).prompt.value, "answer": steps}


def _answer_as_a_reply(row: Fields, roles: RoleValues) -> Any:
    """A worked answer is taught whole. The model is shown lettered options, so an option's place becomes its letter."""
    answer, options = roles.answer.value, option_texts(roles.options.value)
    if roles.letter:
        return roles.letter
    if options and str(answer) in map(str, range(len(options))) and str(answer) not in options:
        return ascii_uppercase[int(answer)]
    if not options and (written := get_field(row, ANSWER_KEYS)) is not None:
        answer = written
    # Of several right answers, one is enough.
    return answer[0] if isinstance(answer, list) and answer and all(isinstance(one, str) for one in answer) else answer


def _require_no_prompt_apart(row: Fields, reply: str) -> None:
    """Refuse a row in which another column may be the prompt, so that none is made of the replies' common prefix."""
    if has_column(row, tuple(PROMPT_COLUMNS)):
        raise ValueError("its prompt is empty")
    known = (*CHOSEN_KEYS, *REJECTED_KEYS, *RESPONSE_KEYS, *ID_KEYS, *SOURCE_KEYS, "system")
    for key, value in row.items():
        text = str(value).strip() if isinstance(value, str | list | dict) else ""
        is_prose = (" " in text or not text.isascii() or text.endswith("?")) and text not in reply
        if is_prose and column_name(key) not in known:
            raise Unusable("it has no prompt, unless another column is one; rename that to prompt", f"column {key}")


def _are_transcripts(one: str, other: str) -> bool:
    return all(_TRANSCRIPT.match(text) and _UP_TO_THE_LAST_MARKER.match(text) for text in (one, other))


def _split_common_prompt(one: str, other: str) -> tuple[str, str, str]:
    """Return the prompt with which both texts start, and the reply that follows it in each."""
    if not one.strip() or not other.strip() or one.strip() == other.strip():
        return "", one, other
    if _TRANSCRIPT.match(one) or _TRANSCRIPT.match(other):
        found = [_UP_TO_THE_LAST_MARKER.match(text) for text in (one, other)]
        if not all(found):
            raise ValueError("a transcript has no Assistant: turn")
    else:
        alike = next((place for place, (a, b) in enumerate(zip(f"{one} ", f"{other} ", strict=False)) if a != b), None)
        # The space lets a text that ends where the other goes on count as a prompt with no reply.
        found = [_UP_TO_THE_LAST_SPACE.match(f"{min(one, other, key=len)} "[:alike])]
    prompt, *others = {match[0] if match else "" for match in found}
    if others or not prompt:
        raise ValueError(DIFFERENT_PROMPTS)
    return prompt, one[len(prompt) :], other[len(prompt) :]


def _prompt_and_reply(prompt: _Prompt, reply: Any, name: str) -> tuple[_Prompt, str | Message]:
    """Return the prompt and the reply. A reply given as messages may replace the prompt, or continue it."""
    if reply and isinstance(reply, dict | list):
        *earlier, last = [reply] if isinstance(reply, dict) else reply
        if _role(last) != "assistant":
            raise ValueError(f"its {name} does not end with an assistant message")
        if earlier:
            prompt = _turns(prompt) + earlier if _role(earlier[0]) == "assistant" else earlier
        message = read_message(last)
        reply = _text(message["content"], name)
        if isinstance(reasoning := get_field(message, _REASONING_KEYS), str) and reasoning.strip():
            reply = reply if "</think>" in str(reply) else f"<think>\n{reasoning.strip()}\n</think>\n\n{reply or ''}"
        if "tool_calls" in message:
            return prompt, {"role": "assistant", "content": reply, "tool_calls": message["tool_calls"]}
    if isinstance(reply, bytes):
        raise ValueError(f"its {name} is not text")
    if reply in (None, [], {}) or not str(reply).strip():
        raise ValueError(f"its {name} is empty")
    return prompt, str(reply)


def _text(content: Any, name: str) -> Any:
    parts = [content] if isinstance(content, dict) else content
    if not isinstance(parts, list):
        return content
    if not all(isinstance(part, dict) and part.get("type", "text") == "text" for part in parts):
        raise ValueError(f"its {name} holds something other than text")
    return "".join(str(part.get("text") or "") for part in parts)


def _chat_row(row: Fields, prompt: _Prompt, roles: RoleValues) -> Fields:
    turns = _turns(prompt)
    if turns and _role(turns[-1]) == "assistant":
        raise ValueError("its prompt ends with an assistant message")
    videos = {"videos": get_field(row, ("video_path",))} if get_field(row, ("video_path",)) else {}
    replaced = (*_REPLACED_KEYS, "history", *(roles.prompt.columns if isinstance(roles.prompt.value, list) else ()))
    kept = {key: value for key, value in row.items() if column_name(key) not in replaced}
    return videos | kept | {"prompt": prompt}


def _turns(prompt: _Prompt) -> list[Message]:
    return prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}] if prompt else []


def _role(message: object) -> str | None:
    return str(read_message(message)["role"]) if isinstance(message, dict) else None


def _keys(row: Fields) -> str:
    return ", ".join(row) or "none"


def _list(value: Any) -> list[Any] | None:
    """Also parses a list that a table's cell holds as JSON."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)
    return value if isinstance(value, list) else None
