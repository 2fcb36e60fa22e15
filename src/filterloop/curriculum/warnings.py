"""Warnings that a run is going wrong, and the counts that they judge.

Each warning is a headline, a colon, the figure, and the setting to change. The counts come from the steps' metrics
while a round trains, and from its rollouts afterwards.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import inf, sqrt
from pathlib import Path
from statistics import fmean, median, variance

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from filterloop.config.schema import Config
from filterloop.config.training import TrainConfig
from filterloop.curriculum.rules import describe_dropped
from filterloop.privacy import redact
from filterloop.records.checkpoints import TrainFolder
from filterloop.records.events import Steps, reported_steps
from filterloop.records.rollouts import EPISODE_COUNTS, ROLLOUT_SCHEMA
from filterloop.records.samples import message_text
from filterloop.records.stored import read_batches, read_table
from filterloop.records.summary import RoundSummary

NO_UPDATE = "No update was made"
NO_SIGNAL = "The reward gave no signal"
DESTROYED = "Training has destroyed the model"

_MOST_CUT_OFF = 0.5
# A run that learns well reaches three in four towards its end.
_MOST_EQUAL = 0.75
_MOST_FAILED_CALLS = 0.5
_MOST_UNGRADED = 0.05
_FEWEST_UNGRADED = 4
_SMALLEST_POOL_SHARE = 0.1
_SMALLEST_FALL = 0.02
_STANDARD_ERRORS = 2
_NEARLY_GUESSING = 0.95
_COLLAPSED_ENTROPY_SHARE = 0.1
_NEARLY_SOLVED = 0.8
_MOST_EQUAL_WITHOUT_ENTROPY = 0.5
_NATS_OF_ONE_COMPLETION = 0.1
FEWEST_STEPS = 3
RECENT_STEPS = 20
_COLUMNS = ["sample_id", "step", "finish_reason", "reward", "score", "error", *EPISODE_COUNTS]
_LONGEST_ERROR = 200
# An outside trainer on TRL reports the same shares under these names.
_IN_TRL = {"truncated": "completions/clipped_ratio", "equal_groups": "frac_reward_zero_std"}


@dataclass(frozen=True)
class Tally:
    """The counts of some rollouts."""

    where: str
    """A phrase that says which rollouts these are, such as `in round 2's training`."""
    rollouts: int
    cut_off: int
    ungraded: int
    is_training: bool = True
    groups: int = 0
    equal_groups: int = 0
    score: float | None = None
    commonest_error: str | None = None
    has_one_reward: bool = False
    """Whether several rollouts were graded, and all got the same reward."""
    episodes: int = 0
    out_of_turns: int = 0
    """The episodes that ended at `max_turns`. They are not among `cut_off`, since another setting helps them."""
    tool_calls: int = 0
    failed_calls: int = 0
    commonest_failed_result: str | None = None


def tally_steps(steps: Sequence[Mapping[str, float]], settings: TrainConfig, pool_size: int, where: str) -> Tally:
    mean = partial(_mean, steps)
    groups = settings.groups_in(len(steps), pool_size)
    rollouts = groups * settings.group_size
    return Tally(
        where,
        rollouts,
        cut_off=round((mean("truncated") or 0) * rollouts),
        ungraded=round((mean("ungraded") or 0) * rollouts),
        groups=groups,
        equal_groups=round((mean("equal_groups") or 0) * groups),
        score=mean("score"),
        episodes=0 if mean("turns") is None else rollouts,
        tool_calls=round((mean("tool_calls") or 0) * rollouts),
        failed_calls=round((mean("failed_calls") or 0) * rollouts),
    )


def _mean(steps: Sequence[Mapping[str, float]], name: str) -> float | None:
    values = [value for step in steps if (value := step.get(name, step.get(_IN_TRL.get(name, "")))) is not None]
    return fmean(values) if values else None


def read_outcomes(files: Iterable[Path]) -> pd.DataFrame:
    empty = ROLLOUT_SCHEMA.empty_table().select(_COLUMNS).append_column("failed_result", pa.array([], pa.string()))
    # Promotion fills in the columns that a file lacks, as those of earlier releases do.
    outcomes: pd.DataFrame = pa.concat_tables([empty, *map(_outcomes, files)], promote_options="default").to_pandas()
    return outcomes


def _outcomes(file: Path) -> pa.Table:
    """Read the messages, which are long, only where most calls have failed."""
    table = read_table(file, _COLUMNS)
    if "failed_calls" in table.column_names:
        calls, failed = (pc.sum(table[name], min_count=0).as_py() for name in ("tool_calls", "failed_calls"))
        if failed > _MOST_FAILED_CALLS * calls:
            return table.append_column("failed_result", pa.array(_failed_results(file), pa.string()))
    return table


def _failed_results(file: Path) -> Iterator[str | None]:
    """Yield the first result of each episode whose calls all failed. Messages do not mark which result is a failure."""
    for batch in read_batches(file):
        for row in batch.select(["messages", "tool_calls", "failed_calls"]).to_pylist():
            have_all_failed = row["failed_calls"] and row["failed_calls"] >= row["tool_calls"]
            messages = json.loads(row["messages"]) if have_all_failed else []
            results = (message_text(message) for message in messages if message["role"] == "tool")
            yield next((_one_line(text.encode(errors="backslashreplace").decode()) for text in results), None)


def _one_line(error: str) -> str:
    return " ".join(redact(error).split())[:_LONGEST_ERROR]


def tally_rollouts(outcomes: pd.DataFrame, where: str, *, is_training: bool = True) -> Tally:
    grouped = outcomes if is_training else outcomes[:0]
    groups = grouped.groupby(["step", "sample_id"])["reward"].agg(["count", "min", "max"])
    groups = groups[groups["count"] > 1]
    errors, scores = outcomes["error"].dropna(), outcomes["score"].dropna()
    failed_results = outcomes["failed_result"].dropna()
    return Tally(
        where,
        len(outcomes),
        cut_off=int((outcomes["finish_reason"] == "length").sum()),
        ungraded=len(outcomes) - len(scores),
        is_training=is_training,
        groups=len(groups),
        equal_groups=int((groups["min"] == groups["max"]).sum()),
        score=float(scores.mean()) if len(scores) else None,
        commonest_error=_one_line(errors.mode()[0]) if len(errors) else None,
        has_one_reward=bool(grouped["reward"].count() > 1 and grouped["reward"].nunique() == 1),
        episodes=int(outcomes["turns"].count()),
        out_of_turns=int((outcomes["finish_reason"] == "max_turns").sum()),
        tool_calls=int(outcomes["tool_calls"].sum()),
        failed_calls=int(outcomes["failed_calls"].sum()),
        commonest_failed_result=failed_results.mode()[0] if len(failed_results) else None,
    )


def tally_training(trained: TrainFolder, settings: TrainConfig, pool_size: int, number: int) -> list[Tally]:
    """Tally a whole round and its last steps. An outside trainer that grades by itself leaves only its metrics."""
    whole, end = f"in round {number}'s training", f"in round {number}'s last {RECENT_STEPS} steps"
    if len(outcomes := read_outcomes(trained.all_rollouts())):
        recent = outcomes[outcomes["step"] > outcomes["step"].max() - RECENT_STEPS]
        return [tally_rollouts(outcomes, whole), tally_rollouts(recent, end)]
    steps = [*reported_steps(trained.folder).values()]
    return [
        tally_steps(part, settings, pool_size, where) for part, where in ((steps, whole), (steps[-RECENT_STEPS:], end))
    ]


def step_rewards(trained: TrainFolder) -> list[float]:
    if len(outcomes := read_outcomes(trained.all_rollouts())):
        return list(outcomes.groupby("step")["reward"].mean().dropna())
    return [step["reward"] for step in reported_steps(trained.folder).values() if "reward" in step]


def headline(warning: str) -> str:
    return warning.partition(":")[0]


def has_warning(row: RoundSummary, kind: str) -> bool:
    return kind in map(headline, row.warnings)


def doubt_about_the_best(rounds: Sequence[RoundSummary], best_round: int | None, score: float | None) -> str | None:
    """A destroyed model can win on validation by a tie or by chance. Only a later gain shows that it has recovered."""
    ancestors = [row for row in rounds if best_round is not None and row.accepted and row.round <= best_round]
    if last := next((row for row in reversed(ancestors) if has_warning(row, DESTROYED)), None):
        has_recovered = last.round != best_round and score is not None and score > (last.validation or 0)
        return None if has_recovered else "which training has probably destroyed"
    if ancestors and all(has_warning(row, NO_UPDATE) for row in ancestors):
        return "which has learnt nothing"
    if ancestors and all(has_warning(row, NO_UPDATE) or has_warning(row, NO_SIGNAL) for row in ancestors):
        return "which has learnt nothing from the reward"
    return None


def about_rollouts(tallies: Iterable[Tally], config: Config) -> list[str]:
    """Return one warning of each kind, from the first tally that shows it."""
    found: dict[str, str] = {}
    for tally in tallies:
        of_episodes = out_of_turns(tally), failing_calls(tally)
        for warning in filter(
            None, (cut_off(tally, config), *of_episodes, equal_rewards(tally, config), ungraded(tally))
        ):
            found.setdefault(headline(warning), warning)
    return list(found.values())


def cut_off(tally: Tally, config: Config) -> str | None:
    if not _is_clearly_over(tally.cut_off, tally.rollouts, _MOST_CUT_OFF):
        return None
    own = config.train.max_completion_tokens if tally.is_training else None
    remedy = "set prompt.stop if the model goes on after its answer"
    if tally.episodes:
        remedy = "shorten the results of tools and the environment, which count towards it"
    return (
        f"Most completions are cut off: {tally.cut_off / tally.rollouts:.0%} {tally.where} reached the limit of "
        f"{own or config.prompt.max_completion_tokens} tokens. Raise {'train' if own else 'prompt'}."
        f"max_completion_tokens, or {remedy}."
    )


def out_of_turns(tally: Tally) -> str | None:
    if not _is_clearly_over(tally.out_of_turns, tally.episodes, _MOST_CUT_OFF):
        return None
    return (
        f"Most episodes run out of turns: {tally.out_of_turns / tally.episodes:.0%} {tally.where} were cut off at "
        "max_turns. Raise it, or see with `filterloop why` whether the model repeats itself."
    )


def failing_calls(tally: Tally) -> str | None:
    share = tally.failed_calls / max(tally.tool_calls, tally.failed_calls, 1)
    # An episode's calls tend to fail together, so they are no more evidence than one call.
    trials = min(tally.tool_calls, tally.episodes)
    if not _is_clearly_over(round(share * trials), trials, _MOST_FAILED_CALLS):
        return None
    result = f" The most common result: {tally.commonest_failed_result}" if tally.commonest_failed_result else ""
    return (
        f"Most tool calls fail: {share:.0%} {tally.where}. A tool may be broken, or the model may get its name or "
        f"arguments wrong. `filterloop why` shows the calls and their results.{result}"
    )


def equal_rewards(tally: Tally, config: Config) -> str | None:
    """Warn if most groups have equal rewards, except under PPO, whose critic lets it learn from them too."""
    if config.train.algorithm == "ppo" or not _is_clearly_over(tally.equal_groups, tally.groups, _MOST_EQUAL):
        return None
    advice = f"Raise train.group_size ({config.train.group_size}) or train.temperature ({config.train.temperature:g})"
    if config.filter.policy != "adaptive":
        advice += ", or set filter.policy to adaptive"
    if tally.score is not None and not 0.2 < tally.score < 0.8:
        remedy = "give data.train harder samples" if tally.score > 0.5 else "check `reward` with `filterloop grade`"
        advice += f". The mean score is {tally.score:.2f}, so also {remedy}"
    return (
        f"Most groups have equal rewards: {tally.equal_groups / tally.groups:.0%} {tally.where}, and these teach "
        f"nothing. {advice}."
    )


def no_update(training: Tally, config: Config, *, has_updated: bool) -> str | None:
    """PPO's critic moves the policy even where all rewards are equal, but not towards anything."""
    score = "" if training.score is None else f", with a mean score of {training.score:.2f}"
    has_learnt = config.train.algorithm == "ppo" or (has_updated and config.train.loss.learns_from_equal_rewards)
    if not has_learnt and training.groups and training.equal_groups == training.groups:
        return (
            f"{NO_UPDATE}: all {training.groups} groups {training.where} had equal rewards{score}, so there was "
            "nothing to learn. Check `reward` with `filterloop grade`, or raise train.group_size or train.temperature."
        )
    if not has_updated and config.train.outside.command:
        return (
            f"{NO_UPDATE}: {training.where}, the outside trainer gave back the weights that it was given. See "
            "`filterloop logs --workers`, and check train.outside.result and its learning rate."
        )
    if not has_updated:
        return (
            f"{NO_UPDATE}: no step {training.where} had both a gradient and a learning rate. Check "
            "train.loss.mask_truncated, which leaves out completions that are cut off, and train.schedule."
        )
    if training.has_one_reward:
        return (
            f"{NO_SIGNAL}: every rollout {training.where} had the same reward{score}. Check `reward` with "
            "`filterloop grade`, or raise train.temperature."
        )
    return None


def destroyed(round_number: int, loss_over_guessing: tuple[float, float] | None, config: Config) -> str | None:
    """Warn if the loss has doubled to about that of uniform guessing or more. Overflowed weights give just that."""
    before, after = loss_over_guessing or (0, 0)
    if after < max(2 * before, _NEARLY_GUESSING):
        return None
    text, rate = "the best of its first rollouts", f"train.learning_rate ({config.train.learning_rate:g})"
    if config.train.outside.command:
        text, rate = "text from its training", "the outside trainer's learning rate"
    return (
        f"{DESTROYED}: in round {round_number}, its loss on {text} rose from {before:.2g} to {after:.2g} times that "
        f"of guessing tokens at random. Lower {rate}."
    )


def starting_entropy(steps: Iterable[Mapping[str, float]]) -> float | None:
    first = [*islice((step["entropy"] for step in steps if "entropy" in step), FEWEST_STEPS)]
    return fmean(first) if first else None


def collapsed_entropy(round_number: int, steps: Steps, earlier: float | None, config: Config) -> str | None:
    """Warn if the policy has stopped exploring before it has solved the task.

    `steps` are the round's so far, and `earlier` is the entropy with which the rounds before it began.
    A policy that learns loses its entropy too, and under steering its training score stays level. But its groups
    still differ where it is not yet right.
    """
    numbers = [number for number, step in steps.items() if "entropy" in step and "score" in step]
    numbers = numbers[len(numbers) // 2 :][-RECENT_STEPS:]
    if len(numbers) < FEWEST_STEPS or not (at_start := earlier or starting_entropy(steps.values())):
        return None
    recent = [steps[number] for number in numbers]
    # One unlikely token makes a collapsed policy's estimate jump, so the mean would hide a collapse.
    entropy, scores = median(step["entropy"] for step in recent), [step["score"] for step in recent]
    may_be_solved = fmean(scores) + _STANDARD_ERRORS * sqrt(variance(scores) / len(scores)) >= _NEARLY_SOLVED
    if entropy >= _COLLAPSED_ENTROPY_SHARE * at_start or may_be_solved or _has_risen(scores):
        return None
    groups = len(recent) * config.train.prompts_per_step
    are_equal = _is_clearly_over(
        round((_mean(recent, "equal_groups") or 0) * groups), groups, _MOST_EQUAL_WITHOUT_ENTROPY
    )
    # A noisy reward differs even between copies of one completion, and PPO may have no groups.
    are_copies = entropy * (_mean(recent, "completion_tokens") or inf) < _NATS_OF_ONE_COMPLETION
    if not (are_equal or are_copies):
        return None
    return (
        f"Entropy has collapsed: it fell from {at_start:.3f} to {entropy:.3f} nats a token in round {round_number}'s "
        f"steps {numbers[0]} to {numbers[-1]}, where the score stays at {fmean(scores):.2f}. The model has stopped "
        f"exploring. Lower train.learning_rate ({config.train.learning_rate:g}), or raise "
        f"train.loss.entropy_weight or {_kl_setting(config)}."
    )


def ungraded(tally: Tally) -> str | None:
    if tally.ungraded < _FEWEST_UNGRADED or not _is_clearly_over(tally.ungraded, tally.rollouts, _MOST_UNGRADED):
        return None
    cause = f" The most common cause: {tally.commonest_error}" if tally.commonest_error else ""
    if tally.episodes:
        return (
            f"Episodes keep failing: {tally.ungraded / tally.rollouts:.0%} of the rollouts {tally.where} could not be "
            f"run or graded. A tool or the environment may be down, or `reward` may fail.{cause}"
        )
    return (
        f"The grader keeps failing: {tally.ungraded / tally.rollouts:.0%} of the rollouts {tally.where} could not be "
        f"graded. Mend `reward`, or raise grading.timeout_seconds if it is only slow.{cause}"
    )


def collapsing_pool(
    round_number: int, before: int, kept: int, dropped: Mapping[str, int], config: Config
) -> str | None:
    """Warn if the pool has halved to under a tenth of the data, or no longer fills a step, unless it is capped."""
    settings, step, total = config.filter, config.train.prompts_per_step, kept + sum(dropped.values())
    has_plunged = 2 * kept <= before and kept < _SMALLEST_POOL_SHARE * total
    if kept == settings.max_samples or not (has_plunged or kept < step <= total):
        return None
    remedies = {
        "adaptive": f"Lower filter.min_chance ({settings.min_chance:g}), or raise filter.explore",
        "band": f"Widen filter.low and filter.high{'' if config.score.over == 'all' else ', or set score.over to all'}",
    }
    advice = remedies.get(settings.policy, "Set filter.policy to adaptive, which lets dropped samples return")
    too_few = f", fewer than a step takes ({step})" if kept < step else ""
    return (
        f"The pool is collapsing: round {round_number} began with {before} of the {total} samples and kept {kept}"
        f"{too_few}. Dropped: {describe_dropped(dict(dropped))}. {advice}."
    )


def has_fallen(best: float, now: float, samples: int) -> bool:
    """Whether the score has fallen by more than a validation set of that size varies by chance."""
    middle = (best + now) / 2
    return best - now > max(_SMALLEST_FALL, sqrt(2 * middle * (1 - middle) / samples))


def reward_without_gain(
    round_number: int, rewards: Sequence[float], best: float, now: float, samples: int, config: Config
) -> str | None:
    """`rewards` has each step's mean since the checkpoint that scored `best` on these validation `samples`."""
    if not (_has_risen(rewards) and has_fallen(best, now, samples)):
        return None
    (early, late), weight = _halves(rewards), _kl_setting(config)
    undo = "" if config.select.refuse_worse else " select.refuse_worse undoes such a round."
    return (
        f"Training reward rises while validation falls: up to round {round_number}, the reward went from "
        f"{fmean(early):.3f} to {fmean(late):.3f} and validation from {best:.3f} to {now:.3f}. The model may be "
        f"overfitting, or exploiting `reward`. Lower train.learning_rate, or raise {weight}.{undo}"
    )


def _kl_setting(config: Config) -> str:
    return f"train.{'ppo' if config.train.algorithm == 'ppo' else 'loss'}.kl_weight"


def _halves(values: Sequence[float]) -> tuple[Sequence[float], Sequence[float]]:
    half = len(values) // 2
    return values[:half], values[len(values) - half :]


def _has_risen(values: Sequence[float]) -> bool:
    """Whether the later half is above the earlier one by more than chance."""
    early, late = _halves(values)
    if len(early) < 2:
        return False
    return fmean(late) - fmean(early) > _STANDARD_ERRORS * sqrt((variance(early) + variance(late)) / len(early))


def _is_clearly_over(count: int, total: int, share: float) -> bool:
    """Whether `count` exceeds that share by more than chance, which would otherwise raise an alarm in most runs."""
    return count > share * total + _STANDARD_ERRORS * sqrt(share * (1 - share) * total)
