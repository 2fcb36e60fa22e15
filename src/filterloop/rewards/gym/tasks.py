"""The levels and graders of reasoning-gym's tasks, with our corrections.

It also runs in the sandbox, so it imports nothing of filterloop's. The library takes seconds to import, so only the
functions do that. Raise the versions of the rows and the reward when a change here affects them.
"""

import json
import re
from contextlib import suppress
from functools import cache
from typing import Any

Entry = dict[str, Any]
"""One of the library's items: its `question`, `answer` and `metadata`."""

FULL_MARKS = 1 - 1e-9
REFUSED = {"composite": "it only mixes other tasks. List those as sources"}
_USABLE_LEVELS = {
    # At the other levels, a question takes seconds to find.
    "countdown": range(2),
    "jugs": range(2),
    "knight_swap": range(0),
    "number_sequence": range(1),
    "puzzle24": range(3),
    "sokoban": range(1, 14),
    "zebra_puzzles": range(4),
    # The library's text has no words or passages as long as the other levels ask for.
    "letter_jumble": range(2),
    "spell_backward": range(4),
    # The grader drops moves of inner layers, which larger cubes need.
    "rubiks_cube": range(1),
}


def task_names() -> list[str]:
    from reasoning_gym.factory import DATASETS

    return sorted(DATASETS.keys() - REFUSED.keys())


@cache
def level_settings(task: str) -> dict[int, dict[str, Any]]:
    """Return the settings of each usable level. A task with no usable curriculum has its defaults as level 0."""
    from reasoning_gym.coaching.base_curriculum import DefaultCurriculumContext, RangeAttributeMode
    from reasoning_gym.factory import CURRICULA

    if task not in CURRICULA:
        return {0: {}}
    curriculum, settings = CURRICULA[task](), {}
    # By default a level also draws from all below it, and would say less of a row's difficulty.
    context = DefaultCurriculumContext(RangeAttributeMode.UPPER_BOUND)
    count = max(len(attribute.levels) for attribute in curriculum.attributes.values())
    for level in _USABLE_LEVELS.get(task, range(count)):
        curriculum.set_global_level(level)
        # Some curricula have levels that their own task rejects.
        with suppress(AssertionError, ValueError):
            config = curriculum.generate_configuration(context=context)
            getattr(config, "validate", lambda: None)()
            settings[level] = vars(config)
    return settings or {0: {}}


def dataset(task: str, level: int, seed: int = 0, size: int = 1) -> Any:
    from reasoning_gym import create_dataset

    return create_dataset(task, **level_settings(task)[level] | {"seed": seed, "size": size})


def reference_answer(task: str, entry: Entry) -> str | None:
    """Return an answer that should get full marks. Tasks with many right answers keep theirs in the metadata."""
    metadata = entry["metadata"]
    match task:
        case "graph_color":
            return json.dumps(metadata["possible_answer"])
        case "intermediate_integration" if "Integral" in entry["answer"]:
            raise ValueError("the reference answer only restates the integral")
        case "propositional_logic":
            return str(metadata["example_answer"])
        case "rubiks_cube":
            moves = reversed(metadata["scramble_moves"].split())
            return " ".join(move[:-1] if move.endswith("'") else f"{move}'" for move in moves)
    return None if entry["answer"] is None else str(entry["answer"]).strip()


def score(task: str, grader: Any, answer: str, entry: Entry) -> float:
    """Grade with `grader`, a data set of the task. `entry` has been through JSON."""
    metadata = entry["metadata"]
    match task:
        case "game_of_life_halting":
            # The library compares the truth values of two strings, so any reply is right.
            return float(answer.casefold() == entry["answer"].casefold())
        case "puzzle24" if sorted(map(int, re.findall(r"\d+", answer))) != sorted(metadata["numbers"]):
            # The library takes any four numbers, so one reply would solve every puzzle.
            return 0.01
        case "arc_agi" | "rearc":
            # These graders compare tuples, which JSON has made lists.
            entry = entry | {"metadata": metadata | {"output": tuple(map(tuple, metadata["output"]))}}
    # A stated answer has lost the white space around it, which some graders expect.
    reference = entry["answer"].strip() if isinstance(entry["answer"], str) else ""
    credit = float(grader.score_answer(entry["answer"] if reference and answer == reference else answer, entry))
    # Many graders pay for containing the reference, as 184 contains 4. That trains a model to write long numbers.
    only_contains_it = reference and credit < FULL_MARKS and reference.replace(",", "") in answer.replace(",", "")
    return 0.0 if only_contains_it else credit
