"""The forms in which files give replies. Each function rewrites a row as a chat row, or raises why it cannot."""

import re
from typing import Any

from filterloop.data.fields import ANSWER_KEYS, ID_KEYS, PROMPT_KEYS, Fields, get_field, has_column
from filterloop.data.nextqa import is_nextqa, nextqa_row
from filterloop.records.samples import Message

CHOSEN_KEYS = ("chosen", "better_output")
REJECTED_KEYS = ("rejected", "worse_output")
RESPONSE_KEYS = ("response", "completion", "output")
DIFFERENT_PROMPTS = "its replies answer different prompts"

# An id is left out since it often names the question, which has several pairs.
_REPLACED_KEYS = (*PROMPT_KEYS, *ID_KEYS, "answer", "chosen", "rejected")
_TRANSCRIPT = re.compile(r"\s*Human:")
_UP_TO_THE_LAST_MARKER = re.compile(r".*\n\r?\nAssistant:|.*\nAssistant:", re.DOTALL)
_UP_TO_THE_LAST_SPACE = re.compile(r".*\S(?=\s)", re.DOTALL)

_Prompt = str | list[Any] | None


def pair_row(row: Fields) -> Fields:
    if not (has_column(row, CHOSEN_KEYS) and has_column(row, REJECTED_KEYS)):
        raise ValueError(f"no chosen and rejected, or better_output and worse_output (its keys: {_keys(row)})")
    # Beside `prompt`, `messages` is often a copy of the chosen conversation.
    prompt = get_field(row, ("prompt", "question", "messages"))
    sides = {"chosen": get_field(row, CHOSEN_KEYS), "rejected": get_field(row, REJECTED_KEYS)}
    if isinstance(turns := get_field(row, ("messages",)), list) and turns and _role(turns[-1]) == "user":
        prompt = turns
    one, other = sides.values()
    if isinstance(one, str) and isinstance(other, str) and (prompt is None or _are_transcripts(one, other)):
        prompt, *parted = _part_texts(one, other)
        sides = dict(zip(sides, parted, strict=True))
    (prompt, chosen), (other_prompt, rejected) = (_part(prompt, side, f"{name} reply") for name, side in sides.items())
    if prompt != other_prompt:
        raise ValueError(DIFFERENT_PROMPTS)
    if chosen.strip() == rejected.strip():
        raise ValueError("its replies are equal")
    response = get_field(row, ("response",))
    answer = response if isinstance(response, str) and response.strip() else chosen
    return _chat_row(row, prompt) | {"answer": answer, "chosen": chosen, "rejected": rejected}


def example_row(row: Fields) -> Fields:
    """Its answer is the reply to imitate. Of a pair that is the chosen one."""
    if has_column(row, CHOSEN_KEYS):
        pair = pair_row(row)
        return pair | {"answer": pair["chosen"]}
    row = nextqa_row(row) if is_nextqa(row) else row
    prompt = get_field(row, PROMPT_KEYS) or _instruction(row)
    if isinstance(prompt, list) and _role(prompt[-1]) == "assistant":
        prompt, response = _part(None, prompt, "response")
    elif has_column(row, (*RESPONSE_KEYS, *ANSWER_KEYS)):
        prompt, response = _part(prompt, get_field(row, (*RESPONSE_KEYS, *ANSWER_KEYS)), "response")
    else:
        raise ValueError(f"no response, completion, output or closing assistant message (its keys: {_keys(row)})")
    return _chat_row(row, prompt) | {"answer": response}


def _instruction(row: Fields) -> str | None:
    """Alpaca's prompt comes in two columns."""
    parts = (get_field(row, (name,)) for name in ("instruction", "input"))
    return "\n\n".join(part for part in parts if isinstance(part, str) and part.strip()) or None


def _are_transcripts(one: str, other: str) -> bool:
    return all(_TRANSCRIPT.match(text) and _UP_TO_THE_LAST_MARKER.match(text) for text in (one, other))


def _part_texts(one: str, other: str) -> tuple[str, str, str]:
    """The prompt with which both texts start, and what follows it in each."""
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


def _part(prompt: _Prompt, reply: Any, name: str) -> tuple[_Prompt, str]:
    """A reply given as messages may bring its prompt with it, or carry the given one on."""
    if reply and isinstance(reply, dict | list):
        *earlier, last = [reply] if isinstance(reply, dict) else reply
        if _role(last) != "assistant":
            raise ValueError(f"its {name} does not end with an assistant message")
        if earlier:
            prompt = _turns(prompt) + earlier if _role(earlier[0]) == "assistant" else earlier
        reply = _text(get_field(last, ("content",)), name)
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


def _chat_row(row: Fields, prompt: _Prompt) -> Fields:
    turns = _turns(prompt)
    if turns and _role(turns[-1]) == "assistant":
        raise ValueError("its prompt ends with an assistant message")
    system = get_field(row, ("system",))
    if turns and isinstance(system, str) and system.strip() and _role(turns[0]) != "system":
        prompt = [{"role": "system", "content": system}, *turns]
    videos = {"videos": get_field(row, ("video_path",))} if get_field(row, ("video_path",)) else {}
    kept = {key: value for key, value in row.items() if key.strip().lower() not in _REPLACED_KEYS}
    return videos | kept | {"prompt": prompt}


def _turns(prompt: _Prompt) -> list[Message]:
    return prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}] if prompt else []


def _role(message: object) -> str | None:
    return str(get_field(message, ("role",))).strip().lower() if isinstance(message, dict) else None


def _keys(row: Fields) -> str:
    return ", ".join(row) or "none"
