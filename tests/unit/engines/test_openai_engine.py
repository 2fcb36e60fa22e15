"""The `openai` engine against mock servers. test_vllm_server.py has a real one."""

import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

from built_models.scripted_models import PLAIN, byte_tokenizer
from common import config_with, infer_job, write_jsonl
from filterloop.data.prompts.codec import PromptCodec
from filterloop.engines.openai import OpenAiEngine
from filterloop.errors import BadInput, RetryableError, StageFailed
from filterloop.records.rollouts import plan_groups
from filterloop.records.samples import Sample
from filterloop.rewards.grader import Grader
from filterloop.rollouts.source import SampleSource
from media_files import Intake, mixed_rows
from mock_servers import Reply, chat_answer, mock_server

SAMPLE = Sample("a", "When?", [3, 14])
THREE = "score={rollouts: 3, temperature: 0.7, top_p: 0.9}"


@pytest.fixture(scope="module")
def grader():
    config = config_with()
    with Grader(config.reward, config.grading) as started:
        yield started


@pytest.fixture
def ask(tiny_model, tmp_path, grader):
    """Gives the samples' rollouts, and the calls that the server got."""

    def rollouts(answer, *overrides, model=tiny_model, samples=(SAMPLE,), **changes):
        with mock_server(answer) as server:
            job = infer_job(tmp_path, model, f"infer.server={{url: '{server.url}', model: m}}", *overrides, **changes)
            codec = PromptCodec.for_job(job)
            maker = SampleSource(OpenAiEngine(job, codec), codec, grader, "digest")
            groups = list(maker.begin(plan_groups(samples, "train", job.config.score, 8, (0,))))
        return [rollout for group in groups for rollout in group.rollouts], server.calls

    return rollouts


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return PromptCodec(tiny_model, config_with().prompt, trust_remote_code=False).tokenizer


def test_a_server_without_token_ids_is_asked_for_each_rollout_with_every_setting(ask):
    rollouts, [_, *calls] = ask(lambda call: chat_answer("3 to 14", tokens=41), THREE, "prompt.system=Be brief.")
    assert [(rollout.text, rollout.score, rollout.completion_tokens) for rollout in rollouts] == [
        ("3 to 14", 1, 41)
    ] * 3
    assert len({call.body.pop("seed") for call in calls}) == 3
    assert calls[0].path == "/v1/chat/completions"
    assert calls[0].body == {
        "model": "m",
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When?"}],
        **{"n": 1, "max_tokens": 8, "temperature": 0.7, "top_p": 0.9, "top_k": -1, "min_p": 0},
        **{"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "return_token_ids": True},
    }


def test_a_server_that_ignores_n_is_asked_for_the_rest(ask, tokenizer):
    tokens = [*tokenizer.encode("3 to 14"), tokenizer.eos_token_id]

    def answer(call):
        prompt = tokenizer.encode(call.body["messages"][0]["content"])
        return chat_answer("not read", token_ids=tokens) | {"prompt_token_ids": prompt}

    rollouts, [_, *calls] = ask(answer, THREE)
    assert [call.body["n"] for call in calls] == [3, 2, 1]
    assert len({call.body["seed"] for call in calls}) == 3
    assert [(rollout.text, rollout.completion_tokens) for rollout in rollouts] == [("3 to 14", len(tokens))] * 3


def test_the_token_ids_of_another_tokenizer_are_not_read(ask):
    [rollout], _ = ask(lambda call: chat_answer("3 to 14", token_ids=[7, 8]) | {"prompt_token_ids": [9, 99999]})
    assert rollout.text == "3 to 14"


def test_a_strict_server_gets_only_openais_settings_unless_the_config_needs_more(ask):
    def answer(call):
        return Reply(400, "unknown: top_k") if "top_k" in call.body else chat_answer("3 to 14")

    [rollout], calls = ask(answer)
    assert rollout.score == 1
    assert not calls[-1].body.keys() & {"min_p", "repetition_penalty", "return_token_ids"}
    with pytest.raises(BadInput, match="unknown: top_k"):
        ask(answer, THREE, "score.top_k=5")


@pytest.mark.parametrize("takes_extensions", [True, False])
def test_a_server_that_wants_max_completion_tokens_gets_that(ask, takes_extensions):
    def answer(call):
        if "max_tokens" in call.body:
            return Reply(400, "max_tokens is not supported with this model")
        return chat_answer("3 to 14") if takes_extensions or "min_p" not in call.body else Reply(400, "unknown: min_p")

    [rollout], calls = ask(answer)
    assert rollout.score == 1
    assert (calls[-1].body["max_completion_tokens"], "min_p" in calls[-1].body) == (8, takes_extensions)


def refusing_long_prompts(status):
    def answer(call):
        is_long = "long" in call.body["messages"][0]["content"]
        return Reply(status, "the prompt is too long") if is_long else chat_answer("3 to 14")

    return answer


@pytest.mark.parametrize("status", [400, 413, 422])
def test_a_sample_that_the_server_refuses_is_ungraded_and_the_others_are_not(ask, status):
    samples = [Sample("b", "How long?", [3, 14]), SAMPLE, Sample("c", "As long?", [3, 14])]
    rollouts, calls = ask(refusing_long_prompts(status), THREE, samples=samples)
    assert [rollout.score for rollout in rollouts] == [None] * 3 + [1] * 3 + [None] * 3
    for rollout in rollouts[:3]:
        assert rollout.error.endswith(f"answered {status}: the prompt is too long")
        assert (rollout.text, rollout.reward, rollout.completion_tokens) == ("", None, 0)
    assert len(calls) == 1 + 3 + 2 + 1, "the probe, the rollouts, each refused sample once, and the settings once"


@pytest.mark.parametrize("status", [401, 404])
def test_a_refusal_that_is_not_about_the_request_fails_the_stage(ask, status):
    with pytest.raises(BadInput, match=f"answered {status}"):
        ask(refusing_long_prompts(status), samples=[Sample("b", "How long?", [3, 14])])


def test_a_server_that_refuses_everything_fails_with_its_reason(ask):
    with pytest.raises(BadInput, match=r"answered 400: it has no chat template\nThe server refuses even a plain"):
        ask(lambda call: Reply(400, "it has no chat template"))


@pytest.mark.loop
def test_refused_samples_count_as_ungraded_in_a_stage(warm_shell, smoke, tmp_path):
    rows = [{"prompt": f"When is {word}?", "answer": [3, 14]} for word in ("long", "one", "two", "three")]
    with mock_server(refusing_long_prompts(400)) as server:
        settings = {
            "model": "generated:tiny",
            "infer": {"engine": "openai", "server": {"url": server.url, "model": "refusing"}},
            "evaluate": {
                "suites": {"spans": {"data": str(write_jsonl(tmp_path / "rows.jsonl", rows)), "reward": "iou"}},
                "arms": {"greedy": {}},
            },
        }
        (config := tmp_path / "served.yaml").write_text(json.dumps(settings))
        failed = warm_shell("evaluate", config, "--set=grading.max_failed_share=0.1", status=1)
        result = warm_shell("evaluate", config, "--set=grading.max_failed_share=0.3", "--json")
    assert re.search("1 of 4 rollouts could not be graded.*the prompt is too long", failed.stderr)
    assert result.json["arms"][0]["scores"] == {"spans": 1}


@pytest.mark.parametrize(
    ("given", "reason", "expected"),
    [
        ("3 to 14", "length", ("3 to 14", "length", 0)),
        ("<answer>3 to 14</answer> or", "length", ("<answer>3 to 14</answer> or", "length", 1)),
        ("3 to 14</a> or 1 to 2", "length", ("3 to 14</a>", "stop", 1)),
        ("3 to 14", "eos", ("3 to 14", "stop", 1)),
        (None, "length", ("", "length", 0)),
        ("", "stop", ("", "stop", 0)),
        (None, "content_filter", ("", "stop", None)),
    ],
)
def test_finish_reasons_and_stop_strings(ask, tokenizer, given, reason, expected):
    [rollout], calls = ask(lambda call: chat_answer(given, reason), "prompt.stop=['</a>']")
    assert (rollout.text, rollout.finish_reason, rollout.score) == expected
    assert rollout.completion_tokens == max(1, len(tokenizer.encode(rollout.text)))
    assert "stop" not in calls[-1].body


@pytest.mark.parametrize(
    ("reply", "error", "cause"),
    [
        (chat_answer("3", "abort"), RetryableError, "gave up"),
        ({"choices": []}, StageFailed, "without a completion"),
        ([], StageFailed, "without a completion"),
        (Reply(404, "There is no model m"), BadInput, "no model m"),
    ],
)
def test_an_answer_that_is_none_is_never_graded(ask, reply, error, cause):
    with pytest.raises(error, match=cause):
        ask(lambda call: reply)


def test_a_prompt_that_the_servers_template_would_not_make_goes_as_token_ids(ask, tokenizer):
    [rollout], calls = ask(lambda call: {"choices": [{"text": "3 to 14"}]}, "prompt.chat=false")
    assert (calls[-1].path, calls[-1].body["prompt"]) == ("/v1/completions", tokenizer.encode("When?"))
    assert rollout.score == 1


def test_images_go_in_their_places_with_the_pixels_that_our_engines_show(ask, vision_model, tmp_path):
    taken = Intake(tmp_path, vision_model("qwen2_5_vl"), [row for row in mixed_rows(tmp_path) if "images" in row])
    _, calls = ask(
        lambda call: chat_answer("1"), *taken.overrides, model=taken.model, samples=taken.samples, **taken.job_fields
    )
    parts = calls[-1].body["messages"][0]["content"]
    assert [part.get("text") for part in parts] == ["Is ", None, " like ", None, "?"]
    for part, shown in zip(parts[1::2], taken.prompts[0].media, strict=True):
        sent = Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))
        assert np.array_equal(sent, taken.codec.vision.library.pixels(shown.medium, shown.view)[0])


@pytest.mark.parametrize("family", ["qwen2_5_vl", pytest.param("smolvlm", marks=pytest.mark.slow)])
def test_video_is_refused(ask, mixed_media, family):
    taken = mixed_media(family)
    with pytest.raises(BadInput, match="the data holds video"):
        ask(
            lambda call: chat_answer("1"),
            *taken.overrides,
            model=taken.model,
            samples=taken.samples,
            **taken.job_fields,
        )


@pytest.fixture
def opening_model(tmp_path):
    """Its template opens the reasoning and takes tools, and its tags are special tokens."""
    byte_tokenizer(PLAIN + "{{ '<think>' }}").save_pretrained(tmp_path / "opens")
    return tmp_path / "opens"


@pytest.mark.parametrize(
    ("message", "reason", "score"),
    [
        ({"content": "1 to 2?</think>3 to 14<|im_end|>1 to 2"}, "length", 1),
        ({"content": "It is 3 to 14, or"}, "length", 0),
        ({"content": "3 to 14", "reasoning_content": "1 to 2?"}, "stop", 1),
        ({"content": None, "reasoning": "It is 3 to 14, or"}, "length", 0),
        ({"content": "3 to 14"}, "stop", 1),
    ],
)
def test_a_servers_text_is_graded_with_its_reasoning_as_reasoning(ask, opening_model, message, reason, score):
    answer = {"choices": [{"message": message, "finish_reason": reason}]}
    [rollout], calls = ask(lambda call: answer, model=opening_model)
    assert rollout.score == score
    assert calls[-1].body["skip_special_tokens"] is False


def test_tools_and_their_turns_go_to_a_server_and_its_calls_are_read(ask, opening_model):
    tools = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
    sent = {"id": "call00000", "type": "function", "function": {"name": "look", "arguments": '{"at": 3}'}}
    calling = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "look", "arguments": {"at": 3}}}],
    }
    sample = Sample("a", [*SAMPLE.messages, calling, {"role": "tool", "content": "Dark."}], [3, 14], tools=tools)
    answer = {"choices": [{"message": {"content": None, "tool_calls": [sent]}, "finish_reason": "tool_calls"}]}
    [rollout], calls = ask(lambda call: answer, model=opening_model, samples=[sample])
    assert calls[-1].body["tools"] == tools
    assert calls[-1].body["messages"][1:] == [
        calling | {"tool_calls": [sent]},
        {"role": "tool", "content": "Dark.", "tool_call_id": "call00000"},
    ]
    assert rollout.text.endswith('{"name": "look", "arguments": {"at": 3}}')


@pytest.mark.parametrize(
    ("prompt", "text", "cause"),
    [
        ([*SAMPLE.messages, {"role": "assistant", "content": "3 to"}], "user: When?\nassistant: 3 to", "a prefill"),
        ("user: When?\nassistant:", "user: When?\nassistant:", "already templated"),
    ],
)
def test_a_prompt_that_chat_cannot_carry_goes_as_token_ids_or_is_refused(ask, tokenizer, prompt, text, cause):
    def answer(call):
        choice = {"message": {}, "text": "", "token_ids": [7]}
        return {"choices": [choice]} | {"prompt_token_ids": tokenizer.encode("Is 3 to 14 a span?")}

    samples = [Sample("a", prompt, [3, 14])]
    _, calls = ask(answer, samples=samples)
    assert (calls[-1].path, calls[-1].body["prompt"]) == ("/v1/completions", tokenizer.encode(text))
    with pytest.raises(BadInput, match=f"{cause}.*infer.server.api"):
        ask(lambda call: chat_answer("14"), samples=samples)
