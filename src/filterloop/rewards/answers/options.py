"""The options of a multiple-choice question, and which of them is the true one."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import count, takewhile
from string import ascii_uppercase

from filterloop.records.literals import labelled_options, lettered, option_texts
from filterloop.records.samples import Sample, message_text
from filterloop.rewards.answers.statements import first_sentence, may_guess, statements, without_text_commands
from filterloop.rewards.answers.tags import answer_text
from filterloop.rewards.answers.texts import plain_text

Options = dict[str, str]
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


def options_of(sample: Sample) -> Options:
    """From its columns, or else from its prompt. Empty if it has none."""
    in_columns = dict(zip(ascii_uppercase, map(plain_text, _in_columns(sample)), strict=False))
    asked = [message_text(message) for message in sample.messages if message.get("role") == "user"]
    found = (_listed_in(text, labels) for labels in (_LABELS, _OTHER_LABELS) for text in asked[-1:])
    shown = next(filter(None, found), {})
    # The prompt may have them in another order, but an index counts through the column.
    is_reordered = sorted(shown.values()) == sorted(in_columns.values()) and not str(sample.answer).isdigit()
    return shown if not in_columns or (is_reordered and "A" in shown) else in_columns


def relabelled_answer(sample: Sample) -> object:
    """Where options have labels of their own, such as ARC's 1 to 4, an answer that is one of those becomes a letter."""
    letters = dict(zip((label for label, _ in labelled_options(_listed(sample))), ascii_uppercase, strict=False))
    return letters.get(str(sample.answer).strip(), sample.answer)


def true_letter(answer: object, options: Options, mode: str) -> str:
    """The answer is a letter, an option's text, both, or an index from 0. Raises ValueError if it names no option."""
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


def option_in_answer(answer: object) -> Options:
    """For a question whose options are unknown: the one that an answer such as "B. a dog" spells out."""
    labelled = _LABELLED.fullmatch(str(answer).strip())
    return {labelled[1].upper(): plain_text(labelled[2])} if labelled and labelled[2] else {}


def ways_to_answer(sample: Sample) -> list[object]:
    """The true option's letter, text or both, if the prompt shows a column's options under letters. Otherwise none.

    Raises ValueError for an answer that may be one option's value or another's index.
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


def letters_named(sample: Sample) -> set[str]:
    """Returns the letters of the options that the answer may name, as a letter, a text or an index."""
    letters, offered = set(), options_of(sample)
    for mode in ("default", "text", "index"):
        with suppress(ValueError):
            letters.add(true_letter(relabelled_answer(sample), offered, mode))
        if letters and mode == "default":
            break
    return letters


def _in_columns(sample: Sample) -> list[str]:
    columns = _columns(sample)
    spread = (takewhile(columns.__contains__, names) for names in ((f"a{n}" for n in count()), ascii_uppercase.lower()))
    values = (_listed(sample), *([columns[name] for name in names] for names in spread))
    return next(filter(None, map(option_texts, values)), [])


def _columns(sample: Sample) -> dict[str, object]:
    return {name.strip().lower(): value for name, value in sample.columns.items() if value not in (None, "")}


def _listed(sample: Sample) -> object:
    columns = _columns(sample)
    return columns.get("options", columns.get("choices"))


def _listed_in(text: str, labels: list[re.Pattern[str]]) -> Options:
    """An option ends at the next label, or with its line."""
    run = max((_last_run(pattern.finditer(text)) for pattern in labels), key=len)
    ends = [label.start() for label in run[1:]] + [len(text)]
    return {
        label[1].upper(): plain_text(text[label.end() : end].strip().partition("\n")[0].rstrip(",;"))
        for label, end in zip(run, ends, strict=False)
    }


def _last_run(labels: Iterable[re.Match[str]]) -> list[re.Match[str]]:
    """From A or 1 upwards."""
    run: list[re.Match[str]] = []
    last_run = run
    for label in labels:
        if label[1] in "Aa1":
            run = [label]
        elif run and ord(label[1]) == ord(run[-1][1]) + 1:
            run.append(label)
            last_run = run
    return last_run


# MERGED: Which option of a multiple-choice question a completion picks.
_ALONE = re.compile(r"(?:option |choice )?[(\[]?([a-z1-9])[)\]]?")
_OPENING = re.compile(
    r"^\W{0,4}([A-Z1-9](?=[.):,](?<!\d[.,](?=\d))|$| - | because\b| since\b)|[a-z](?=\)|\. ))", re.MULTILINE
)
_ONE_BY_ONE = re.compile(r"^\W{0,4}(?:option \(?)?[a1][.):].*\n(?:.*\n){0,9}\W{0,4}(?:option \(?)?[b2]\b", re.I | re.M)
_LETTER = re.compile(r"(?<![\w'\u2019-])(?<!\w\.)[A-Z1-9](?![\w'\u2019-]|\.\w)|(?<=\()[a-z](?=\))")
# A unit, or the name of a part, a point or an unknown.
_NAMES_SOMETHING_ELSE = re.compile(
    r"(?:\u00b0|\\circ\}?|\d|\b(?:degrees?|parts?|steps?|case|figure|table|equation|point|vitamin|let))"
    r"(?:\\?[ ~]|\\,)*\(?\Z",
    re.IGNORECASE,
)
# The article and the pronoun: "A dog barks", but not "A is right".
_A_WORD = re.compile(r"(?:(?:^|(?<=[.!?:] )|(?<=\n))A|I|\d) (?!(?:is|was|or|and|because|since|seems|fits)\b)[a-z]")
_DENIED_BEFORE = re.compile(
    r"(?:\bnot|n't|\bnor|\bneither|\bthan|\binstead of)(?: be)?(?: option| an?| the)? \(?$", re.I
)
_DENIED_AFTER = re.compile(r"\)? (?:is|are|was|seems) ?(?:not\b|n't|wrong|incorrect|false)", re.IGNORECASE)
_LONGEST_DENIAL = 30
_REASON = re.compile(r"\b(?:because|since)\b")
_REMARK_ON_ANOTHER = re.compile(
    r"(?:Option|Choice) \(?[A-Z]\)? (?!(?:is|would be) (?:also )?(?:correct|right))\w"
    r"|(?:The|An?) (?:(?:second|next)[ -]best|tempting|wrong|incorrect|worst) (?:option|choice)\b"
)
_CONCLUSION = re.compile(
    r"(?:^|(?<=[.!] ))(?:(?:Therefore|Thus|Hence|So)\b[^.\n]{0,200}|[A-Z] is the (?:\w+ )?answer)\.?\Z",
    re.MULTILINE,
)
_END_OF_A_CHOICE = re.compile(r"\n|\. |,? ?\b(?:because|since)\b", re.IGNORECASE)
_MARKUP = re.compile(r"[*`$]")


def read_choice(completion: str, options: Options, letters: str, is_cut_off: bool = False) -> str | None:
    """None unless it picks just one of `letters`. `options` has the texts that are known."""
    for statement in statements(completion, is_cut_off, of_a_choice=True):
        if picked := _picked(statement.text, options, letters):
            return picked.pop() if len(picked) == 1 else None
    answer = answer_text(completion)
    picked = _picked(
        answer if may_guess(completion, is_cut_off) else _leading_choice(answer, options), options, letters
    )
    return picked.pop() if len(picked) == 1 else None


def _leading_choice(text: str, options: Options) -> str:
    """The "B" or "B. tin" with which a reply opens, before it goes on to explain."""
    text = _MARKUP.sub("", text).lstrip()
    if not (label := _OPENING.match(text)) or len(_OPENING.findall(text)) > 1:
        return ""
    said, *rest = _END_OF_A_CHOICE.split(text[label.end() :].lstrip(".):,- "), maxsplit=1)
    return label[1] if rest and plain_text(said) in ("", options.get(label[1].upper())) else ""


def _picked(text: str, options: Options, letters: str) -> set[str]:
    plain = plain_text(text)
    if (alone := _ALONE.fullmatch(plain)) and alone[1].upper() in letters:
        return {alone[1].upper()}
    if whole := {letter for letter, option in options.items() if option == plain}:
        return whole
    text = _MARKUP.sub("", without_text_commands(text)).strip()
    openings = [label for label in _OPENING.finditer(text) if label[1].upper() in letters]
    if len({label[1].upper() for label in openings}) == 1 and openings[0].start() == 0:
        # It leads with its choice, so the reasons that follow may name other options.
        rest = first_sentence(text[openings[0].end() :].partition("\n")[0].lstrip(".):, "))
        rest = "" if _REMARK_ON_ANOTHER.match(rest) and text.startswith(".", openings[0].end()) else rest
        return {openings[0][1].upper()} | _named(_REASON.split(rest)[0], options, letters)
    if (last := _CONCLUSION.search(text)) and (concluded := _named(_REASON.split(last[0])[0], options, letters)):
        return concluded
    if _ONE_BY_ONE.search(text):  # its first reason is then no reason for a choice
        return _named(text, options, letters)
    return _named(_REASON.split(text)[0], options, letters) or _named(text, options, letters)


def _named(text: str, options: Options, letters: str) -> set[str]:
    """The options that it names and does not deny."""
    named = set()
    unread = text
    # Longest first, and blanked once found: "red car" does not also name "car", nor "vitamin C" option C.
    for letter, option in sorted(options.items(), key=lambda entry: -len(entry[1])):
        if option and not (len(option) == 1 and option.isalpha()):
            words = r"\s+".join(map(re.escape, option.split()))
            words = words.replace("'", "['\u2019]")
            pattern = re.compile(rf"(?<![\w-])(?<!\d[.,]){words}(?!\w|[.,]\d)", re.IGNORECASE)
            if any(not _is_denied(text, mention) for mention in pattern.finditer(unread)):
                named.add(letter)
            unread = pattern.sub(lambda mention: " " * len(mention[0]), unread)
    for mention in _LETTER.finditer(unread):
        if mention[0].upper() in letters and _is_a_choice(text, mention) and not _is_denied(text, mention):
            named.add(mention[0].upper())
    return named


def _is_a_choice(text: str, letter: re.Match[str]) -> bool:
    start, end = letter.span()
    is_a_name = _NAMES_SOMETHING_ELSE.search(text, max(0, start - _LONGEST_DENIAL), start)
    return not (is_a_name or _A_WORD.match(text, start) or text.startswith(("=", " ="), end))


def _is_denied(text: str, mention: re.Match[str]) -> bool:
    start, end = mention.span()
    return bool(_DENIED_BEFORE.search(text, max(0, start - _LONGEST_DENIAL), start) or _DENIED_AFTER.match(text, end))
