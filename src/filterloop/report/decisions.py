"""One sample's history in plain sentences, for `why` and the HTML report: each round's evidence and decision."""

import json
from itertools import groupby
from typing import Any

from filterloop.config.loading import for_round, load_config
from filterloop.config.schema import Config
from filterloop.curriculum.histories import NOT_SCORED, find_sample, rounds_of
from filterloop.records.ledger import Example, SampleRound
from filterloop.records.samples import Sample, message_text
from filterloop.report.episodes import Entry, ending_sentence, fit_entries, read_entries
from filterloop.report.text import indented, printable, shortened, without_nan
from filterloop.store.runs import RunFolder

_POLICIES_WITHOUT_SCORES = ("none", "random")
_LONGEST_TEXT = 600
_LONGEST_EPISODE = 6000
_MOST_LINES_OF_AN_ENTRY = 12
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
            | {"examples": list(map(_example_json, one.examples))}
            | {"status": _ledger_status(one.status), "evidence": evidence_sentence(one), "decision": decision}
            for one, decision in zip(rounds, decisions, strict=True)
        ]
        print(json.dumps({"run": summary.run, "sample": without_nan(fields), "rounds": told}, indent=1))
        return
    lines = _describe(sample, summary.run)
    for one, decision in zip(rounds, decisions, strict=True):
        lines += ["", f"{'Baseline' if one.round is None else f'Round {one.round}'}: {one.status}"]
        examples = [line for example in one.examples for line in _example_lines(example)]
        lines += [f"  {evidence_sentence(one)}", *examples, f"  {decision}"]
    if sample.set != "train":
        lines += ["", f"It is held out in the set {sample.set!r}, and so never enters a pool."]
    elif not rounds:
        lines += ["", "No filter has decided on it yet."]
    print(printable("\n".join(lines)))


def evidence_sentence(one: SampleRound) -> str:
    if not one.rollouts:
        seen = "No rollouts were made."
    else:
        kinds = {"in training": one.training_rollouts, "to score it": one.rollouts - one.training_rollouts}
        counts = " and ".join(f"{count} {kind}" for kind, count in kinds.items() if count)
        seen = f"Rollouts: {counts}."
        if one.graded < one.rollouts:
            failure = "run or graded" if _has_episodes(one) else "graded"
            seen += f" {one.rollouts - one.graded} could not be {failure}, and do not count."
        if one.truncated_share:
            limit = "the limit on tokens or turns" if _has_episodes(one) else "the length limit"
            seen += f" {one.truncated_share:.0%} were cut off at {limit}, so it may only look hard."
    if one.score is None:
        return seen
    is_from_scoring = 0 < one.training_rollouts < one.rollouts and one.reason != "broken"
    basis = "From the latter, its score is" if is_from_scoring else "Its score is"
    if one.chance_to_differ is not None:
        basis = f"From {'these, ' if one.graded else ''}earlier rounds and similar samples, its score is believed to be"
    return f"{seen} {basis} {one.score:.2f} (95%: {one.low:.2f} to {one.high:.2f})."


def decision_sentence(one: SampleRound, config: Config) -> str:
    verbs = {(True, True): "Kept", (False, True): "Re-admitted", (True, False): "Dropped", (False, False): "Left out"}
    sentence = f"{verbs[one.was_in_pool, one.kept]}: {_reason_text(one, config)}."
    return f"{sentence} The round was refused, so this did not take effect." if one.refused else sentence


def example_label(example: Example) -> str:
    grade = f"not graded: {example.error}" if example.score is None else f"score {example.score:.2f}"
    return f"{example.made_for}, {grade}{'' if example.finish_reason == 'stop' else ', cut off'}"


def _has_episodes(one: SampleRound) -> bool:
    return any(example.episode for example in one.examples)


def _example_json(example: Example) -> dict[str, Any]:
    fields = example.model_dump(exclude={"episode"})
    if not (episode := example.episode):
        return fields
    return fields | episode.model_dump() | {"messages": without_nan(json.loads(episode.messages))}


def _example_lines(example: Example) -> list[str]:
    label = f"[{example_label(example)}]"
    if not example.episode:
        return [_quoted(label, example.text, 4)]
    lines = [f"    {shortened(' '.join(label.split()), _LONGEST_TEXT)}"]
    entries = fit_entries(read_entries(example.episode), _LONGEST_EPISODE, _LONGEST_TEXT)
    for turn, own in groupby(entries, lambda entry: entry.turn):
        lines += [f"      turn {turn}"] if turn else []
        lines += [_entry_text(entry, 8 if turn else 6) for entry in own]
    return [*lines, f"      {ending_sentence(example)}"]


def _entry_text(entry: Entry, indent: int) -> str:
    lines, half = entry.text.splitlines(), _MOST_LINES_OF_AN_ENTRY // 2
    if len(lines) > _MOST_LINES_OF_AN_ENTRY:
        lines[half:-half] = ["[...]"]
    return indented(f"{entry.label}:", "\n".join(lines) or "(empty)", indent)


def _ledger_status(status: str) -> str:
    """The JSON uses only the ledger's statuses. A null score shows that a sample was not scored."""
    return "unsure" if status == NOT_SCORED else status


def _settings(run: RunFolder, number: int | None) -> Config:
    return for_round(load_config(str(run.owner_of_round(number).config)), number)


def _describe(sample: Sample, run: str) -> list[str]:
    lines = [f"Sample {sample.id} in run {run}" + (f", from {sample.source}" if sample.source else "")]
    texts = [(message["role"], message_text(message, "<media>")) for message in sample.messages]
    # An environment may supply the whole prompt.
    lines += [_quoted(f"{role}:", text, 2) for role, text in texts if text or sample.prompt]
    lines += [f"  {medium.kind}: {medium.label}" for medium in sample.media]
    return [*lines, _quoted("answer:", json.dumps(sample.answer, ensure_ascii=False), 2)]


def _quoted(label: str, text: str, indent: int) -> str:
    return indented(label, shortened(text, _LONGEST_TEXT).strip(), indent)


def _reason_text(one: SampleRound, config: Config) -> str:
    settings, has_posterior = config.filter, config.filter.policy == "adaptive"
    differs = f"the scores of a group differ with a chance of {one.chance_to_differ or 0:.0%}"
    if has_posterior and one.reason in ("too_hard", "too_easy"):
        if one.graded and one.status == "too_hard" and (one.chance_trainable or 0) >= 0.25:
            return "it is too hard for now, since every answer so far was wrong. It can return later"
        return f"it is {one.reason.replace('_', ' ')} for now, as {differs}. It can return later"
    match one.reason:
        case "kept" if has_posterior and one.status == "unsure":
            return f"too little is known to drop it; {differs}"
        case "kept" if has_posterior:
            return f"{differs}, so it has something to teach"
        case "kept" if settings.policy in _POLICIES_WITHOUT_SCORES:
            return "it was drawn at random" if settings.policy == "random" else "the policy `none` keeps every sample"
        case "kept":
            return f"{_policy_name(config)} chose it by that score"
        case "too_hard" | "too_easy":
            return f"{_policy_name(config)} counts that score as {one.reason.replace('_', ' ')}"
        case "unsure":
            return "it is not clear that it has something to teach, and it more likely has not. It can return later"
        case "explored":
            return "it was drawn at random from the rest, to check what is believed of them"
        case "topped_up":
            return f"it is among the best of the rest, which fill up the pool; {differs}"
        case "over_max_samples":
            return f"others were drawn for the {settings.max_samples} places (filter.max_samples)"
        case "over_share":
            return "it could have stayed, but its source's share of the pool was full (filter.keep_source_shares)"
        case "broken" if _has_episodes(one):
            return "its episodes could not be run or graded, as when a tool is down. It can return after the next round"
        case "broken":
            return "its rollouts could not be graded. It can return after the next round"
        case "grader_was_down" if _has_episodes(one):
            return "no episode of any sample could be run and graded, which says nothing against this one"
        case "grader_was_down":
            return "no rollout of any sample could be graded, which says nothing against this one"
        case "dropped_earlier":
            return "it was dropped before, and with `score.over: pool` it is not scored again"
        case _:
            return f"{_policy_name(config)} did not choose it"


def _policy_name(config: Config) -> str:
    settings = config.filter
    rules = {"band": f" ({settings.low:g} < score < {settings.high:g})", "time-r1": " (0 < score <= 0.7)"}
    return f"the policy `{settings.policy.rpartition('/')[2]}`{rules.get(settings.policy, '')}"
