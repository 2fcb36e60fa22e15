"""Real files of well-known data sets, read with no setting."""

import json
import re

import pyarrow.parquet as pq
import pytest

from common import shared
from filterloop.api.inspecting import inspect
from filterloop.config.task import DataConfig, RewardPart
from filterloop.data.preferences.readers import ExampleReader, PairReader
from filterloop.records.samples import message_text
from filterloop.rewards.attempts import Attempt
from filterloop.rewards.functions import load_reward


def last_box(row):
    text, depth = row["solution"].rpartition("\\boxed{")[2], 0
    for place, character in enumerate(text):
        depth += (character == "{") - (character == "}")
        if depth < 0:
            return text[:place]
    raise AssertionError(row["solution"])


# For each file: the texts of a row's question, its answer as a model would box it, and the reward.
MATH_SETS = {
    "aqua.jsonl": (
        lambda r: [r["question"], *(o[2:] for o in r["options"])],
        lambda r: r["correct"],
        "multiple_choice",
    ),
    "asdiv.jsonl": (lambda r: [r["body"], r["question"]], lambda r: r["answer"], "math"),
    "math500.jsonl": (lambda r: [r["problem"]], lambda r: r["answer"], "math"),
    "minerva_math.jsonl": (lambda r: [r["problem"]], last_box, "math"),
    "mmlu_stem.jsonl": (lambda r: [r["question"], *r["choices"]], lambda r: "ABCD"[r["answer"]], "multiple_choice"),
    "olympiadbench.jsonl": (lambda r: [r["question"]], lambda r: r["final_answer"][0].replace("$", ""), "math"),
    "orz_math500.json": (lambda r: [r["prompt"][0]["value"]], lambda r: r["final_answer"], "math"),
    "polaris_minerva.parquet": (
        lambda r: [r["prompt"][0]["content"]],
        lambda r: r["reward_model"]["ground_truth"][0].strip(),
        "math",
    ),
    "sat_math.jsonl": (
        lambda r: [r["question"], *re.split(r"(?:^| )[A-D][.)] ", r["options"])],
        lambda r: r["Answer"],
        "multiple_choice",
    ),
    "svamp.jsonl": (lambda r: [r["Body"], r["Question"]], lambda r: f"{r['Answer']:.0f}", "math"),
}


def bare(answer):
    """`x=5` and `5 (pears)` are no other answers than `5`."""
    return answer.partition(" (")[0].removeprefix("x=")


def rows_of(file):
    if file.suffix == ".parquet":
        return pq.read_table(file).to_pylist()
    text = file.read_text()
    return json.loads(text) if file.suffix == ".json" else [json.loads(line) for line in text.split("\n") if line]


def rows_and_samples(name):
    file = shared(f"data/{name}")
    found = inspect(file)
    kept = [row for number, row in enumerate(rows_of(file), 1) if number not in {one.row for one in found.set_aside}]
    assert len(kept) >= 0.99 * len(rows_of(file))
    return list(zip(kept, found.samples, strict=True))


@pytest.mark.parametrize("name", MATH_SETS)
def test_a_prompt_is_the_whole_question_and_nothing_else(name):
    for row, sample in rows_and_samples(f"math_sets/{name}"):
        [rest] = map(message_text, sample.messages)
        for text in filter(str.strip, MATH_SETS[name][0](row)):
            before, found, rest = re.sub(r"^\n[A-E]\. ", "", rest).partition(text.strip())
            assert found
            assert not before.strip()
        assert not rest.strip()


@pytest.mark.parametrize("name", MATH_SETS)
@pytest.mark.lengthy
def test_a_rows_own_answer_is_right_and_another_rows_is_wrong(name):
    _, answer_of, reward = MATH_SETS[name]
    grade, pairs = load_reward(RewardPart(name=reward)), rows_and_samples(f"math_sets/{name}")
    answers, own, others = [answer_of(row) for row, _ in pairs], [], []
    for place, (_, sample) in enumerate(pairs):
        other = next(one for one in answers[place + 1 :] + answers if bare(one) != bare(answers[place]))
        try:
            right, wrong = grade(sample, [Attempt(rf"\boxed{{{one}}}", []) for one in (answers[place], other)])
        except ValueError:
            continue
        own.append(right)
        others += [(answers[place], other)] if wrong else []
    assert sum(own) >= 0.99 * len(rows_of(shared(f"data/math_sets/{name}")))
    assert others == []


def test_alpacas_prompt_is_its_instruction_and_its_input():
    for row, sample in rows_and_samples("chat_layouts/alpaca_en_demo.json"):
        assert sample.prompt.split() == f"{row['instruction']} {row['input']}".split()
        assert sample.answer == row["output"]


def read(kind, name):
    file = shared(f"data/chat_layouts/{name}")
    reader = kind(DataConfig(train=str(file)))
    return rows_of(file), list(reader.samples("train", "train", [str(file)]))


def test_a_pairs_prompt_is_its_conversation():
    for row, sample in zip(*read(PairReader, "dpo_en_demo.json"), strict=True):
        assert list(map(message_text, sample.messages)) == [turn["value"] for turn in row["conversations"]]
        assert (sample.columns["chosen"], sample.columns["rejected"]) == (
            row["chosen"]["value"],
            row["rejected"]["value"],
        )


def test_a_conversation_with_tools_keeps_every_turn_but_its_last():
    for row, sample in rows_and_samples("chat_layouts/glaive_toolcall_en_demo.json"):
        assert [tool["function"] for tool in sample.tools or []] == json.loads(row["tools"])
        for turn, message in zip(row["conversations"][:-1], sample.messages, strict=True):
            if turn["from"] == "function_call":
                assert message["tool_calls"][0]["function"] == json.loads(turn["value"])
            else:
                assert message["content"] == turn["value"]


def test_only_ktos_good_replies_are_imitated_and_none_is_in_a_prompt():
    rows, samples = read(ExampleReader, "kto_en_demo.json")
    assert [sample.answer for sample in samples] == [row["messages"][-1]["content"] for row in rows if row["label"]]
    assert all(
        sample.messages == row["messages"][:-1] for row, sample in rows_and_samples("chat_layouts/kto_en_demo.json")
    )
