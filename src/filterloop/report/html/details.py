"""What opens under a sample's row: the whole prompt, and each round as `filterloop why` tells it."""

import json
from collections.abc import Sequence
from typing import Any

from filterloop.records.ledger import SampleRound
from filterloop.records.samples import Sample, message_text
from filterloop.report.decisions import decision_sentence, evidence_sentence
from filterloop.report.excerpts import example_label, shortened
from filterloop.report.html.source import Source
from filterloop.report.html.text import all_shown

_LONGEST_TEXT, _SHORTEST_COMPLETION = 4000, 400
_CHARACTERS_OF_COMPLETIONS = 12_000_000


def answer_text(sample: Sample) -> str:
    if sample.answer is None:
        return ""
    return sample.answer if isinstance(sample.answer, str) else json.dumps(sample.answer, ensure_ascii=False)


def describe_samples(
    source: Source, samples: Sequence[Sample], histories: dict[str, list[SampleRound]]
) -> list[dict[str, Any]]:
    lengths = [len(example.text) for rounds in histories.values() for one in rounds for example in one.examples]
    longest = max(_SHORTEST_COMPLETION, min(_LONGEST_TEXT, _CHARACTERS_OF_COMPLETIONS // max(1, len(lengths))))
    if max(lengths, default=0) > longest:
        source.leave_out(f"Completions of more than {longest:,} characters lack their middle.")
    return [_describe(source, sample, histories[sample.id], longest) for sample in samples]


def _describe(source: Source, sample: Sample, rounds: Sequence[SampleRound], longest: int) -> dict[str, Any]:
    parts = [(str(message["role"]), message_text(message, "[media] ")) for message in sample.messages]
    parts += [(medium.kind, medium.label) for medium in sample.media]
    parts += [("answer", answer_text(sample))] * (sample.answer is not None)
    if any(len(text) > _LONGEST_TEXT for _, text in parts):
        source.leave_out(f"Messages and answers of more than {_LONGEST_TEXT:,} characters lack their middle.")
    return {
        "parts": _labelled(parts, _LONGEST_TEXT),
        "rounds": {str(one.round): _tell(source, one, longest) for one in rounds},
    }


def _tell(source: Source, one: SampleRound, longest: int) -> dict[str, Any]:
    config = None if source.summary.only_scores else source.settings(one.round)
    sentences = evidence_sentence(one), decision_sentence(one, config) if config else ""
    examples = [(example_label(example), example.text) for example in one.examples]
    (evidence, decision), *completions = _labelled([sentences, *examples], longest)
    return {"evidence": evidence, "decision": decision, "completions": completions}


def _labelled(pairs: Sequence[tuple[str, str]], longest: int) -> list[list[str]]:
    texts = [shortened(text, longest) for text in all_shown([text for pair in pairs for text in pair])]
    return [texts[place : place + 2] for place in range(0, len(texts), 2)]
