"""Gives built-in rewards and users' functions, written for TRL or for verl, one calling convention."""

import asyncio
import copy
import inspect
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any, Protocol

from filterloop import plugins
from filterloop.config.task import RewardPart
from filterloop.records.samples import Message, Sample, text_with_calls, with_observation
from filterloop.rewards.attempts import Attempt
from filterloop.rewards.builtin import BuiltinReward, builtin_reward, mode_of
from filterloop.rewards.logged import RewardLog
from filterloop.tools.snapshots import restored

_Call = Callable[[dict[str, Any]], Any]


class RewardFunction(Protocol):
    def __call__(
        self, sample: Sample, attempts: Sequence[Attempt], log: RewardLog | None = None
    ) -> list[float | None]: ...


def load_reward(part: RewardPart) -> RewardFunction:
    if isinstance(builtin := builtin_reward(part), BuiltinReward):
        return partial(_call_builtin, builtin, mode_of(part))
    function = plugins.load(part.name)
    parameters = inspect.signature(function).parameters
    # All calls share one event loop, since a client that the function keeps is bound to its first loop.
    runner = asyncio.Runner()

    def call(arguments: dict[str, Any]) -> Any:
        result = function(**plugins.accepted_by(function, arguments) | part.options)
        return runner.run(result) if inspect.iscoroutine(result) else result

    if "completions" not in parameters and {"solution_str", "solution_strs"} & parameters.keys():
        return partial(_call_as_verl, call, "solution_strs" in parameters)
    return partial(_call_as_trl, call)


def _call_builtin(
    builtin: BuiltinReward, mode: str, sample: Sample, attempts: Sequence[Attempt], log: RewardLog | None = None
) -> list[float | None]:
    return [builtin.grade(one.tagged_text, sample, mode, one.opening, one.is_cut_off) for one in attempts]


def _call_as_trl(
    call: _Call, sample: Sample, attempts: Sequence[Attempt], log: RewardLog | None = None
) -> list[float | None]:
    log = log or RewardLog()
    hooks = {"trainer_state": attempts[0].trainer_state, "log_metric": log.log_metric, "log_extra": log.log_extra}
    values = _one_for_each(call(_trl_arguments(sample, attempts) | hooks), attempts)
    return [None if value is None else _number(value) for value in values]


def _call_as_verl(
    call: _Call, is_batched: bool, sample: Sample, attempts: Sequence[Attempt], log: RewardLog | None = None
) -> list[float | None]:
    each = [_verl_arguments(sample, attempt) for attempt in attempts]
    if is_batched:
        results = _one_for_each(call({f"{name}s": [one[name] for one in each] for name in each[0]}), attempts)
    else:
        results = list(map(call, each))
    for rollout, result in enumerate(results):
        if isinstance(result, Mapping):
            if "score" not in result:
                raise TypeError(f"the dict that it returns needs a 'score', and has only {list(result)}")
            results[rollout] = result["score"]
            if log:
                log.log_details(rollout, {name: value for name, value in result.items() if name != "score"})
    return [None if value is None else _number(value) for value in results]


def _one_for_each(values: Any, attempts: Sequence[Attempt]) -> list[Any]:
    if isinstance(values, Mapping) or not hasattr(values, "__len__") or len(values) != len(attempts):
        raise TypeError(f"it should return a list with one value for each of the {len(attempts)} completions")
    return list(values)


def _number(value: Any) -> float:
    """Map an infinity to NaN. A string raises TypeError, even if it spells a number."""
    return float(value) if math.isfinite(value) else math.nan


def _verl_arguments(sample: Sample, attempt: Attempt) -> dict[str, Any]:
    columns, messages = sample.columns, attempt.messages
    graded_by = columns.get("reward_model")
    truth = graded_by.get("ground_truth", sample.answer) if isinstance(graded_by, dict) else sample.answer
    extra_info = copy.deepcopy(columns.get("extra_info") or {})
    if isinstance(extra_info, dict):
        # verl counts the prompt as a turn, and the results of one turn's calls as one.
        turns = 1 + sum(1 for _ in groupby(message["role"] == "assistant" for message in messages))
        extra_info |= {"num_turns": turns, "rollout_reward_scores": {}}
    return {
        "data_source": sample.source,
        "solution_str": "\n".join(map(text_with_calls, messages)),
        "ground_truth": copy.deepcopy(truth),
        "extra_info": extra_info,
    }


def _trl_arguments(sample: Sample, attempts: Sequence[Attempt]) -> dict[str, Any]:
    per_sample = sample.columns | {"answer": sample.answer}
    transcripts = [attempt.transcript for attempt in attempts]
    prompts = [with_observation(sample, one.observation).conversation if one else sample.prompt for one in transcripts]
    arguments: dict[str, Any] = {name: [copy.deepcopy(value) for _ in attempts] for name, value in per_sample.items()}
    if environments := [restored(one.environment) for one in transcripts if one and one.environment]:
        arguments["environments"] = environments
    is_text = isinstance(sample.prompt, str) and not any(transcripts)
    return arguments | {
        "prompts": list(map(copy.deepcopy, prompts)),
        "completions": [attempt.text if is_text else _completion(attempt) for attempt in attempts],
        "completion_ids": [attempt.token_ids for attempt in attempts],
    }


def _completion(attempt: Attempt) -> list[Message]:
    messages = copy.deepcopy(attempt.messages)
    for place, listed in attempt.transcript.listed_results.items() if attempt.transcript else ():
        # A result may have been left out for its length, or hold objects of a module that is not loaded here.
        with suppress(IndexError, ImportError):
            messages[place]["content"] = pickle.loads(listed)
    return messages
