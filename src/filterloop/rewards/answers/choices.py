"""Reads which option of a multiple-choice question a completion picks."""

import re

from filterloop.rewards.answers.options import OptionTexts
from filterloop.rewards.answers.statements import first_sentence, may_guess, stated_answers, without_text_commands
from filterloop.rewards.answers.tags import answer_text
from filterloop.rewards.answers.texts import plain_text

_ALONE = re.compile(r"(?:option |choice )?[(\[]?([a-z1-9])[)\]]?")
_OPENING = re.compile(
    r"^\W{0,4}([A-Z1-9](?=[.):,](?<!\d[.,](?=\d))|$| - | because\b| since\b)|[a-z](?=\)|\. ))", re.MULTILINE
)
_ONE_BY_ONE = re.compile(r"^\W{0,4}(?:option \(?)?[a1][.):].*\n(?:.*\n){0,9}\W{0,4}(?:option \(?)?[b2]\b", re.I | re.M)
_LETTER = re.compile(r"(?<![\w'\u2019-])(?<!\w\.)[A-Z1-9](?![\w'\u2019-]|\.\w)|(?<=\()[a-z](?=\))")
# After these, a letter is a unit, or the name of a part, a point or an unknown.
_NAMES_SOMETHING_ELSE = re.compile(
    r"(?:\u00b0|\\circ\}?|\d|\b(?:degrees?|parts?|steps?|case|figure|table|equation|point|vitamin|let))"
    r"(?:\\?[ ~]|\\,)*\(?\Z",
    re.IGNORECASE,
)
# This matches A and I as words: "A dog barks", but not "A is right".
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


def read_choice(completion: str, options: OptionTexts, letters: str, is_cut_off: bool = False) -> str | None:
    """Return None unless the completion picks exactly one of `letters`. `options` has the known option texts."""
    for statement in stated_answers(completion, is_cut_off, of_a_choice=True):
        if picked := _picked(statement.text, options, letters):
            return picked.pop() if len(picked) == 1 else None
    answer = answer_text(completion)
    picked = _picked(
        answer if may_guess(completion, is_cut_off) else _leading_choice(answer, options), options, letters
    )
    return picked.pop() if len(picked) == 1 else None


def _leading_choice(text: str, options: OptionTexts) -> str:
    """The "B" or "B. tin" with which a reply opens, before it goes on to explain."""
    text = _MARKUP.sub("", text).lstrip()
    if not (label := _OPENING.match(text)) or len(_OPENING.findall(text)) > 1:
        return ""
    said, *rest = _END_OF_A_CHOICE.split(text[label.end() :].lstrip(".):,- "), maxsplit=1)
    return label[1] if rest and plain_text(said) in ("", options.get(label[1].upper())) else ""


def _picked(text: str, options: OptionTexts, letters: str) -> set[str]:
    plain = plain_text(text)
    if (alone := _ALONE.fullmatch(plain)) and alone[1].upper() in letters:
        return {alone[1].upper()}
    if whole := {letter for letter, option in options.items() if option == plain}:
        return whole
    text = _MARKUP.sub("", without_text_commands(text)).strip()
    openings = [label for label in _OPENING.finditer(text) if label[1].upper() in letters]
    if len({label[1].upper() for label in openings}) == 1 and openings[0].start() == 0:
        # The reply leads with its choice, so the reasons that follow may name other options.
        rest = first_sentence(text[openings[0].end() :].partition("\n")[0].lstrip(".):, "))
        rest = "" if _REMARK_ON_ANOTHER.match(rest) and text.startswith(".", openings[0].end()) else rest
        return {openings[0][1].upper()} | _named(_REASON.split(rest)[0], options, letters)
    if (last := _CONCLUSION.search(text)) and (concluded := _named(_REASON.split(last[0])[0], options, letters)):
        return concluded
    if _ONE_BY_ONE.search(text):  # The reply goes through the options, so its first reason is not for a choice.
        return _named(text, options, letters)
    return _named(_REASON.split(text)[0], options, letters) or _named(text, options, letters)


def _named(text: str, options: OptionTexts, letters: str) -> set[str]:
    """Return the options that the text names and does not rule out."""
    named = set()
    unread = text
    # Longer options are matched first and blanked, so "red car" does not also name "car", nor "vitamin C" option C.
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
