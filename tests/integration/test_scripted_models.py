"""Models whose template opens the reasoning, whose tags are special tokens, or whose EOS does not end a turn."""

import json

import pytest

from built_models.scripted_models import build_scripted_models
from common import config_with, infer_job, run_worker, train_job, write_jsonl
from filterloop.data.prompts.codec import PromptCodec
from filterloop.engines.openai import OpenAiEngine
from filterloop.engines.transformers.engine import TransformersEngine
from filterloop.engines.vllm.server import VllmServerEngine
from filterloop.launch.protocol import Resources
from filterloop.records.chunks import ChunkQueue
from filterloop.records.rollouts import plan_groups
from filterloop.records.samples import Sample
from filterloop.rewards.grader import Grader
from filterloop.rollouts.episodes import run_episodes
from filterloop.rollouts.source import SampleSource
from vllm_servers import vllm_server

# For each question, its score and its format.
GRADES = {
    "opens-think": {"a": (1, 1), "b": (0, 0)},
    "special-tags": {"c": (1, 1), "d": (0, 1)},
    "base-eos": {"e": (1, 0), "c": (1, 1)},
}
THOUGHT = "<think>Six sevens.</think>"
# The model, its settings, and what it says to each question.
ENDINGS = [
    ("base-eos", [], {"e": "It is 42.", "c": f"{THOUGHT}<answer>42</answer>"}),
    ("special-tags", ["prompt.stop=['.</think>']"], {"c": THOUGHT, "e": "It is 42."}),
]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return build_scripted_models(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def grader():
    config = config_with("reward=[math, format]")
    with Grader(config.reward, config.grading) as started:
        yield started


def generate(engine, codec, requests):

    def one_turn(request):
        return (yield request)

    return (generation for _, generation in run_episodes(engine, codec, map(one_turn, requests)))


def requests_for(job, questions):
    return plan_groups([Sample(name, name, "42") for name in questions], "train", job.config.score, 64, (0,))


def said_in_a_worker(job, questions, folder, resources, launcher):
    queue = ChunkQueue(job.queue)
    queue.open()
    [chunk] = queue.post(requests_for(job, questions), chunk_size=8)
    queue.close()
    run_worker(job, folder, resources, launcher)
    rows = queue.read_result(chunk).to_pylist()
    assert [row["completion_tokens"] for row in rows] == [*map(tokens_until_the_end, (row["text"] for row in rows))]
    return {row["sample_id"]: row["text"] for row in rows if row["finish_reason"] == "stop"}


def tokens_until_the_end(text):
    return {"It is 42.": 10, THOUGHT: 13, f"{THOUGHT}<answer>42</answer>": 18}[text]


@pytest.mark.parametrize("model", GRADES)
def test_a_models_turns_get_the_right_score_and_format(models, tmp_path, grader, model):
    job = infer_job(tmp_path, models / model)
    codec = PromptCodec.for_job(job)
    groups = list(
        SampleSource(TransformersEngine(job, codec), codec, grader, "").begin(requests_for(job, GRADES[model]))
    )
    rollouts = [group.rollouts[0] for group in groups]
    assert {one.sample_id: (one.score, one.parts["format"]) for one in rollouts} == GRADES[model]


@pytest.mark.loop
@pytest.mark.parametrize(
    "model", ["opens-think", *(pytest.param(name, marks=pytest.mark.slow) for name in ("special-tags", "base-eos"))]
)
def test_the_command_gives_the_right_scores(warm_shell, models, tmp_path, model):
    right = GRADES[model]
    write_jsonl(tmp_path / "rows.jsonl", [{"id": name, "question": name, "answer": "42"} for name in right])
    settings = {
        "model": str(models / model),
        "reward": ["math", {"name": "format", "weight": 0.1}],
        "data": {"train": "rows.jsonl"},
        "prompt": {"max_completion_tokens": 64},
        "score": {"rollouts": 1, "temperature": 0},
    }
    (config := tmp_path / "config.yaml").write_text(json.dumps(settings))
    result = warm_shell("score", config, "--json")
    assert {row["id"]: row["score"] for row in result.json["samples"]} == {key: own[0] for key, own in right.items()}


@pytest.mark.parametrize("shares", [True, False])
@pytest.mark.parametrize(("model", "settings", "right"), ENDINGS)
def test_both_of_our_decoders_stop_at_the_end(models, tmp_path, model, settings, right, shares):
    job = infer_job(tmp_path, models / model, f"train.share_prompt={shares}", *settings)
    codec = PromptCodec.for_job(job)
    groups = list(generate(TransformersEngine(job, codec), codec, requests_for(job, right)))
    assert {group.request.sample.id: group.reports[0].text for group in groups} == right
    assert all(group.reports[0].tokens == tokens_until_the_end(group.reports[0].text) for group in groups)


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.parametrize(("model", "settings", "right"), ENDINGS)
def test_vllm_stops_at_the_end(models, tmp_path, vllm, model, settings, right):
    job = infer_job(tmp_path, models / model, "reward=math", *settings, runtime={"engine": "vllm"})
    assert said_in_a_worker(job, right, tmp_path, Resources(vllm.python), vllm.launcher) == right


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.parametrize(("model", "settings", "right"), ENDINGS)
def test_a_vllm_server_stops_at_the_end_and_takes_any_prompt(models, tmp_path, model, settings, right):
    asked = {"role": "user", "content": "c"}
    samples = [
        Sample("prefill", [asked, {"role": "assistant", "content": "<think>Six"}]),
        Sample("ready", "<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n<think>"),
        Sample("tools", "c", tools=[{"type": "function", "function": {"name": "dim", "parameters": {}}}]),
    ]
    with vllm_server(models / model, tmp_path) as server:
        served = f"infer.server={{url: '{server.url}', model: served}}", f"train.server.url={server.url}"
        job = train_job(tmp_path, models / model, *served, *settings)
        codec = PromptCodec.for_job(job)
        scoring, training = OpenAiEngine(job, codec), VllmServerEngine(job, codec)
        training.weights_label = "default"
        for engine in (scoring, training):
            made = list(generate(engine, codec, requests_for(job, right)))
            assert {group.request.sample.id: group.reports[0].text for group in made} == right
            assert all(group.reports[0].tokens == tokens_until_the_end(group.reports[0].text) for group in made)
        made = generate(scoring, codec, plan_groups(samples, "train", job.config.score, 64, (0,)))
        turns = {group.request.sample.id: (group.attempts[0].turn, group.reports[0].error) for group in made}
    assert turns["prefill"] == turns["ready"] == (right["c"], None)
    assert turns["tools"][1] is None
