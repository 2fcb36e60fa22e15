"""Finds the options of a multiple-choice question, and the true one. Intake and the grader both use it."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import count, takewhile
from string import ascii_uppercase
from typing import Any

from filterloop.records.literals import parsed
from filterloop.records.samples import Sample, message_text
from filterloop.rewards.answers.texts import plain_text

OPTION_KEYS = ("options", "choices")
"""The columns that hold all of a question's options."""
OptionTexts = dict[str, str]
"""Each option's plain text, by its capital letter, or by its digit if the prompt numbers them."""

_LABEL = re.compile(r"(?<!\S)\(?([A-Z])(?:[.:]\s|\))")
# Where runs are equally long, the first of these wins: labels that open lines come before that of "vitamin A.".
_LABELS = [re.compile(rf"^ *+{_LABEL.pattern}", re.MULTILINE), _LABEL]
_OTHER_LABELS = [
    re.compile(r"(?<!\S)\(?([a-z])(?: ?\)|\.)\s"),
    re.compile(r"^ *+\(?([1-9])[.):]\s", re.MULTILINE),
    re.compile(r"(?<!\S)\(?([1-9])\)\s"),
]
_VALUE = re.compile(r"-?\d[\d.]*")
_LABELLED = re.compile(r"\(?([A-Za-z]|[1-9](?=[.):](?!\d)))(?:[.):]|(?:[.:]\s+|\)\s*)(.+))?", re.DOTALL)

_COLUMN_LABEL = re.compile(r"(?:^|(?<=[\s,;]))\(?([A-Za-z](?= ?[.):])|\d\d?(?=\)|[.:]\s)) ?[.):]")
_LETTERS = list(ascii_uppercase)
_NUMBERS = [str(number) for number in range(1, 100)]


def options_of(sample: Sample) -> OptionTexts:
    """Return the options in the sample's columns, or else those in its prompt. There may be none."""
    in_columns = dict(zip(ascii_uppercase, map(plain_text, _in_columns(sample)), strict=False))
    asked = [message_text(message) for message in sample.messages if message.get("role") == "user"]
    found = (_listed_in(text, labels) for labels in (_LABELS, _OTHER_LABELS) for text in asked[-1:])
    shown = next(filter(None, found), {})
    # The prompt may have them in another order, but an index counts through the column.
    is_reordered = sorted(shown.values()) == sorted(in_columns.values()) and not str(sample.answer).isdigit()
    return shown if not in_columns or (is_reordered and "A" in shown) else in_columns


def true_letter(answer: object, options: OptionTexts, mode: str) -> str:
    """The answer is a letter, an option's text, both, or an index from 0. Raise ValueError if it names no option."""
    if isinstance(answer, float) and answer.is_integer():
        answer = int(answer)
    written = str(answer).strip() if isinstance(answer, str | int | float) else ""
    by_text = [letter for letter, text in options.items() if written and text == plain_text(written)]
    by_index = [letter for index, letter in enumerate(options) if written == str(index)]
    if mode == "default" and "1" in options:
        by_index = [written] if written in options else []
    labelled = _LABELLED.fullmatch(written)
    if mode != "default":
        letters = by_index if mode == "index" else by_text
    elif labelled and labelled[1].upper() in (options or ascii_uppercase) and not (labelled[2] and by_text):
        letters = [labelled[1].upper()]
    elif by_text and by_index and by_text != by_index:
        raise ValueError("the answer is one option's text and another's index, so `mode: text` or `index` must choose")
    else:
        letters = by_text or by_index
    if len(letters) != 1:
        raise ValueError("the answer is not the letter, text or index of one option")
    return letters[0]


def relabelled_answer(sample: Sample) -> object:
    """Where options have labels of their own, such as ARC's 1 to 4, an answer that is one of those becomes a letter."""
    letters = dict(zip((label for label, _ in labelled_options(_listed(sample))), ascii_uppercase, strict=False))
    return letters.get(str(sample.answer).strip(), sample.answer)


def letters_named(sample: Sample) -> set[str]:
    """Return the letters of the options that the answer may name, as a letter, a text or an index."""
    letters, offered = set(), options_of(sample)
    for mode in ("default", "text", "index"):
        with suppress(ValueError):
            letters.add(true_letter(relabelled_answer(sample), offered, mode))
        if letters and mode == "default":
            break
    return letters


def ways_to_answer(sample: Sample) -> list[object]:
    """List the true option's letter, its text and both, if the prompt shows a column's options under letters.

    Raise ValueError for an answer that may be one option's value or another's index.
    """
    if not (texts := _in_columns(sample)) or not any(lettered(texts) in message_text(one) for one in sample.messages):
        return []
    answer, named = relabelled_answer(sample), letters_named(sample)
    by_value = {
        letter for letter, text in zip(ascii_uppercase, texts, strict=False) if _VALUE.findall(text) == [str(answer)]
    }
    if len(named := named | by_value) > 1:
        raise ValueError("the answer may be one option's value or another's index, and is not a letter")
    both = [(letter, texts[ascii_uppercase.index(letter)]) for letter in named]
    return [
        way for letter, text in both for way in (letter, text, f"{letter}. {text}", *([answer] if by_value else []))
    ]


def option_in_answer(answer: object) -> OptionTexts:
    """Return the one option that an answer such as "B. a dog" spells out, for a question with unknown options."""
    labelled = _LABELLED.fullmatch(str(answer).strip())
    return {labelled[1].upper(): plain_text(labelled[2])} if labelled and labelled[2] else {}


def labelled_options(value: Any) -> list[tuple[str | None, str]]:
    """Parse a column's options as (own label or None, text). The list is empty if the value holds no options."""
    value = parsed(value)
    if isinstance(value, dict):
        named = {str(key).upper(): item for key, item in value.items() if item is not None}
        texts, labels = named.get("TEXT"), named.get("LABEL")
        if not isinstance(texts, list):
            labels = [label for label in (_LETTERS if "A" in named else ["0", *_NUMBERS]) if label in named]
            texts = [named[label] for label in labels]
        labels = labels if isinstance(labels, list) and len(labels) == len(texts) else [None] * len(texts)
        value = [{"label": label, "text": text} for label, text in zip(labels, texts, strict=True)]
    if isinstance(value, str):
        value = _split_at_labels(value.strip()) or (
            [] if value.lstrip().startswith("[") else value.strip().splitlines()
        )
    items = [one if isinstance(one, dict) else {"text": one} for one in value] if isinstance(value, list) else []
    if len(items) < 2 or not all(isinstance(item.get("text"), str | int | float) for item in items):
        return []
    texts = [str(item["text"]).strip() for item in items]
    found = [label for text in texts if (label := _COLUMN_LABEL.match(text))]
    if [label[1].upper() for label in found] in (_LETTERS[: len(texts)], _NUMBERS[: len(texts)]):
        return [(label[1].upper(), label.string[label.end() :].strip()) for label in found]
    return [
        (None if (own := one.get("label")) is None else str(own), text) for one, text in zip(items, texts, strict=True)
    ]


def option_texts(value: Any) -> list[str]:
    return [text for _, text in labelled_options(value)]


def lettered(options: list[str]) -> str:
    """Write each option on a lettered line. A list that is longer than the alphabet gets dashes instead."""
    labels = [f"{letter}." for letter in _LETTERS] if len(options) <= len(_LETTERS) else ["-"] * len(options)
    return "\n".join(f"{label} {option}" for label, option in zip(labels, options, strict=False))


def _in_columns(sample: Sample) -> list[str]:
    columns = _columns(sample)
    spread = (takewhile(columns.__contains__, names) for names in ((f"a{n}" for n in count()), ascii_uppercase.lower()))
    values = (_listed(sample), *([columns[name] for name in names] for names in spread))
    return next(filter(None, map(option_texts, values)), [])


def _columns(sample: Sample) -> dict[str, object]:
    return {name.strip().lower(): value for name, value in sample.columns.items() if value not in (None, "")}


def _listed(sample: Sample) -> object:
    columns = _columns(sample)
    return next((columns[name] for name in OPTION_KEYS if name in columns), None)


def _listed_in(text: str, labels: list[re.Pattern[str]]) -> OptionTexts:
    """An option ends at the next label, or with its line."""
    run = max((_last_run(pattern.finditer(text)) for pattern in labels), key=len)
    ends = [label.start() for label in run[1:]] + [len(text)]
    return {
        label[1].upper(): plain_text(text[label.end() : end].strip().partition("\n")[0].rstrip(",;"))
        for label, end in zip(run, ends, strict=False)
    }


def _last_run(labels: Iterable[re.Match[str]]) -> list[re.Match[str]]:
    """Return the last run of consecutive labels that starts at A or 1."""
    run: list[re.Match[str]] = []
    last_run = run
    for label in labels:
        if label[1] in "Aa1":
            run = [label]
        elif run and ord(label[1]) == ord(run[-1][1]) + 1:
            run.append(label)
            last_run = run
    return last_run


def _split_at_labels(text: str) -> list[str]:
    """Split text such as "A) oak B) tin". All labels have one form, so that "set B." does not split an option."""
    if not (first := _COLUMN_LABEL.match(text)) or first[1] not in "Aa1":
        return []
    starts = [0]
    for label in _COLUMN_LABEL.finditer(text, first.end()):
        if label[0] == first[0].replace(first[1], chr(ord(first[1]) + len(starts))):
            starts.append(label.start())
    return [text[start:end].rstrip(" ,;") for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]
