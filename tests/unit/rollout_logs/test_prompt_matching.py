import pytest

from filterloop.records.samples import Sample
from filterloop.rollout_logs.matching import AMBIGUOUS, UNMATCHED, match_rollouts
from filterloop.rollout_logs.reading import Asked

FRAMES = {
    "bare": "{}",
    "qwen": "system\nYou are a helpful assistant.\nuser\n{}\nassistant\n",
    "glued": "systemToday is Monday.user{}assistant",
    "worked example": "user\nQ: What is 11 + 7\nA: 18\nQ: {}\nThink first.\nassistant\n",
}


def said(*turns):
    return [{"role": role, "content": text} for role, text in zip(turns[::2], turns[1::2], strict=True)]


def matched(prompts, logged):
    samples = [one if isinstance(one, Sample) else Sample(str(place), one) for place, one in enumerate(prompts)]
    asked = [one if isinstance(one, Asked) else Asked(None, one, None) for one in logged]
    return match_rollouts(asked, samples, {sample.id: place for place, sample in enumerate(samples)}).tolist()


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
@pytest.mark.parametrize("count", [3, 40])
def test_a_question_is_told_from_those_that_contain_it(frame, count):
    questions = ["What is 11 + 7", "What is 1", "What is 1 + 7 + 2", "1 + 7", "a"]
    questions += [f"What is {number} + 7" for number in range(20, 20 + count)]
    strangers = ["What is 20 + 70", "Tell me: What is 21 + 7", "Who?"]
    found = matched(questions, map(frame.format, questions + strangers))
    assert found == [*range(len(questions)), *[UNMATCHED] * len(strangers)]


def test_prompts_that_share_no_frame_match_unless_they_hold_two_questions():
    logged = [
        "At 9: Why is ice cold? Go.",
        "At 10: Why is ice cold? And blue? Now.",
        "Why is ice cold? Why is tea hot?",
    ]
    assert matched(["Why is ice cold?", "Why is ice cold? And blue?", "Why is tea hot?"], logged) == [0, 1, AMBIGUOUS]


def test_earlier_turns_and_system_messages_tell_samples_apart():
    prompts = [f"Question {number}?" for number in range(12)]
    prompts += [said("user", "Question 1?", "assistant", "Yes.", "user", "Sure?")]
    prompts += [said("system", tone, "user", "Question 2?") for tone in ("Be brief.", "Be brief. Be kind.")]
    turns = [Sample("", prompt).messages for prompt in prompts]
    logged = ["".join(f"{one['role']}\n{one['content']}\n" for one in own) + "assistant\n" for own in turns]
    assert matched(prompts, logged) == list(range(len(prompts)))


def test_what_decoding_changes_is_ignored():
    assert matched(["<image>Cafe\u0301 , is n't it ?\r\n"], ["user\nCafé, isn't it?<|im_end|>\nassistant"]) == [0]


def test_the_answer_decides_between_equal_questions():
    samples = [Sample(name, "Find x.", answer) for name, answer in (("a", 3), ("b", "4"), ("c", "4"))]
    assert matched(samples, [Asked(None, "Find x.", truth) for truth in ("3", "4", None)]) == [0, AMBIGUOUS, AMBIGUOUS]


def test_an_id_decides_unless_the_prompt_is_another_samples():
    logged = [("1", None), ("1", "Reworded."), ("1", "Same?"), ("9", "Other?"), ("0", "Other?")]
    assert matched(["Same?", "Same?", "Other?"], [Asked(*one, None) for one in logged]) == [1, 1, 1, 2, AMBIGUOUS]
