"""`filterloop why`: a sample, each round's evidence on it, and each decision."""

import json
import textwrap

from filterloop.config.loading import for_round, load_config
from filterloop.config.schema import Config
from filterloop.curriculum.histories import NOT_SCORED, find_sample, rounds_of
from filterloop.records.samples import Sample, message_text
from filterloop.report.decisions import decision_sentence, evidence_sentence, example_label, shortened
from filterloop.report.text import printable, without_nan
from filterloop.store.runs import RunFolder

_LONGEST_TEXT = 600
_ONLY_SCORED = "This run only scores, so no filter has decided on it."


def explain_sample(run: RunFolder, sample_id: str, *, as_json: bool) -> None:
    summary = run.summary()
    sample = find_sample(summary, sample_id)
    rounds = rounds_of(summary, sample_id) if sample.set == "train" else []
    decisions = [
        _ONLY_SCORED if summary.only_scores else decision_sentence(one, _settings(run, one.round)) for one in rounds
    ]
    if as_json:
        fields = {name: getattr(sample, name) for name in ("id", "set", "source", "messages", "answer")}
        told = [
            one.model_dump()
            | {"status": _as_in_the_ledger(one.status), "evidence": evidence_sentence(one), "decision": decision}
            for one, decision in zip(rounds, decisions, strict=True)
        ]
        print(json.dumps({"run": summary.run, "sample": without_nan(fields), "rounds": told}, indent=1))
        return
    lines = _describe(sample, summary.run)
    for one, decision in zip(rounds, decisions, strict=True):
        lines += ["", f"{'Baseline' if one.round is None else f'Round {one.round}'}: {one.status}"]
        examples = [_quoted(f"[{example_label(example)}]", example.text, 4) for example in one.examples]
        lines += [f"  {evidence_sentence(one)}", *examples, f"  {decision}"]
    if sample.set != "train":
        lines += ["", f"It is held out in the set {sample.set!r}, and so never enters a pool."]
    elif not rounds:
        lines += ["", "No filter has decided on it yet."]
    print(printable("\n".join(lines)))


def _as_in_the_ledger(status: str) -> str:
    """The JSON keeps to the ledger's words, and its null score says the rest."""
    return "unsure" if status == NOT_SCORED else status


def _settings(run: RunFolder, number: int | None) -> Config:
    return for_round(load_config(str(run.owner_of_round(number).config)), number)


def _describe(sample: Sample, run: str) -> list[str]:
    lines = [f"Sample {sample.id} in run {run}" + (f", from {sample.source}" if sample.source else "")]
    lines += [_quoted(f"{message['role']}:", message_text(message, "<media>"), 2) for message in sample.messages]
    lines += [f"  {medium.kind}: {medium.label}" for medium in sample.media]
    return [*lines, _quoted("answer:", json.dumps(sample.answer, ensure_ascii=False), 2)]


def _quoted(label: str, text: str, indent: int) -> str:
    text = shortened(text, _LONGEST_TEXT).strip()
    return " " * indent + f"{label} " + textwrap.indent(text, " " * (indent + 2)).lstrip()
