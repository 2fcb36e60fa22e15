"""A round's evidence on one sample, and the decision that followed, in plain sentences."""

from filterloop.config.schema import Config
from filterloop.records.ledger import Example, SampleRound

_PICKING_POLICIES = ("none", "random")


def evidence_sentence(one: SampleRound) -> str:
    if not one.rollouts:
        seen = "No rollouts were made."
    else:
        kinds = {"in training": one.training_rollouts, "to score it": one.rollouts - one.training_rollouts}
        counts = " and ".join(f"{count} {kind}" for kind, count in kinds.items() if count)
        seen = f"Rollouts: {counts}."
        if one.graded < one.rollouts:
            seen += f" {one.rollouts - one.graded} could not be graded, and do not count."
        if one.truncated_share:
            seen += f" {one.truncated_share:.0%} were cut off at the length limit, so it may only look hard."
    if one.score is None:
        return seen
    is_from_scoring = 0 < one.training_rollouts < one.rollouts and one.reason != "broken"
    basis = "From the latter, its score is" if is_from_scoring else "Its score is"
    if one.chance_to_differ is not None:
        basis = f"From {'these, ' * bool(one.graded)}earlier rounds and similar samples, its score is believed to be"
    return f"{seen} {basis} {one.score:.2f} (95%: {one.low:.2f} to {one.high:.2f})."


def decision_sentence(one: SampleRound, config: Config) -> str:
    verbs = {(True, True): "Kept", (False, True): "Re-admitted", (True, False): "Dropped", (False, False): "Left out"}
    sentence = f"{verbs[one.was_in_pool, one.kept]}: {_because(one, config)}."
    return f"{sentence} The round was refused, so this did not take effect." if one.refused else sentence


def _because(one: SampleRound, config: Config) -> str:
    settings, has_beliefs = config.filter, config.filter.policy == "adaptive"
    differs = f"the scores of a group differ with a chance of {one.chance_to_differ or 0:.0%}"
    if has_beliefs and one.reason in ("too_hard", "too_easy"):
        if one.graded and one.status == "too_hard" and (one.chance_trainable or 0) >= 0.25:
            return "it is too hard for now, since every answer so far was wrong. It can return later"
        return f"it is {one.reason.replace('_', ' ')} for now, as {differs}. It can return later"
    match one.reason:
        case "kept" if has_beliefs:
            return f"{differs}, so it {'probably ' * (one.status == 'unsure')}has something to teach"
        case "kept" if settings.policy in _PICKING_POLICIES:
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
        case "broken":
            return "its rollouts could not be graded. It can return after the next round"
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


# MERGED: Parts of prompts and completions, for `why` and the report.
def shortened(text: str, longest: int) -> str:
    """The end of a long text is kept too, since that is where an answer is."""
    return text if len(text) <= longest else f"{text[: longest // 2]} [...] {text[-longest // 2 :]}"


def example_label(example: Example) -> str:
    grade = f"not graded: {example.error}" if example.score is None else f"score {example.score:.2f}"
    return f"{example.made_for}, {grade}{', cut off' * (example.finish_reason == 'length')}"
