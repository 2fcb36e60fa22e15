"""Training and scoring against a real vLLM server. The trainer's interpreter has no vLLM."""

import json
import shlex
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from common import USER_CODE, infer, rows_of, run_worker, train_job
from filterloop.errors import BadInput, RetryableError
from filterloop.launch.protocol import Resources
from filterloop.records.checkpoints import TrainFolder
from media_files import Intake, mixed_rows
from mock_servers import Reply, mock_server
from scripted_episodes import PARITY
from strategies import SHARDED, case, settings_of
from vllm_rollouts import MOVING, greedy_rollouts
from vllm_servers import vllm_server

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

VARIED = f"reward={USER_CODE}/rewards.py:varied"
LEARNING = "train={steps: 3, learning_rate: 0.02, temperature: 0.8, loss: {kl_weight: 0.001, kl: abs}}"
FOUR_STEPS = "train={engine: vllm-server, steps: 4, learning_rate: 0.003}", "train.server.concurrency=1"
SERVER, OPENAI = {"engine": "vllm-server"}, {"engine": "openai"}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    """Its model's generation config would change every rollout, if a request left a setting out."""
    folder = tmp_path_factory.mktemp("server")
    model = shutil.copytree(tiny_model, folder / "model")
    (model / "generation_config.json").write_text(json.dumps({"repetition_penalty": 50.0, "top_k": 2, "min_p": 0.5}))
    with vllm_server(model, folder) as running:
        yield running


@pytest.fixture(scope="module")
def steady_server(tiny_model, tmp_path_factory):
    """It samples one completion at a time. Otherwise timing makes up the batches, and so moves their floats."""

    def one_by_one(call):
        if call.path != "/inference/v1/generate":
            return relayed(running, call)
        sampling, choices = call.body["sampling_params"], []
        for index in range(sampling.get("n", 1)):
            own = sampling | {"n": 1} | ({"seed": sampling["seed"] + index} if "seed" in sampling else {})
            body = call.body | {"sampling_params": own}
            answer = httpx.post(running.url + call.path, json=body, trust_env=False, timeout=120).json()
            choices.append(answer["choices"][0] | {"index": index})
        return answer | {"choices": choices}

    with (
        vllm_server(tiny_model, tmp_path_factory.mktemp("steady"), "--no-enable-prefix-caching") as running,
        mock_server(one_by_one) as relay,
    ):
        yield SimpleNamespace(url=relay.url, stop=running.stop, start=running.start)


def served_job(folder, model, url, *overrides):
    folder.mkdir(exist_ok=True)
    return train_job(folder, model, VARIED, LEARNING, f"train.server.url={url}", *overrides, samples=4, runtime=SERVER)


def relayed(server, call):
    method = "GET" if "_info" in call.path or call.path == "/v1/models" else "POST"
    response = httpx.request(method, server.url + call.path, json=call.body, trust_env=False, timeout=120)
    return Reply(response.status_code, response.text)


def assert_sampled_from_the_updated_weights(steps):
    """`kl` is how far the trainer has moved from the first weights, and `engine_gap` how far the server is from it."""
    assert len(steps) == 3
    assert min(step["kl"] for step in steps[1:]) > 0.05
    assert max(step["engine_gap"] for step in steps) < 1e-3


# First, while the server has the weights that it started with.
@pytest.mark.parametrize("setting", ["prompt.stop=[]", "prompt.stop=[' to']", "infer.server.api=completions"])
def test_greedy_scoring_equals_that_of_transformers(tiny_model, tmp_path, launcher, server, setting):
    served = f"infer.server={{url: '{server.url}', model: served}}"
    theirs = infer(tmp_path / "server", tiny_model, launcher, served, setting, runtime=OPENAI)
    assert theirs == infer(tmp_path / "transformers", tiny_model, launcher, setting)


def test_greedy_episodes_equal_those_of_transformers(tiny_model, tmp_path, launcher, server):
    served, sizes = (
        f"infer.server={{url: '{server.url}', model: served}}",
        {"max_tokens": 80, "longest_prompt_tokens": 200},
    )
    theirs = infer(tmp_path / "server", tiny_model, launcher, served, *PARITY, runtime=OPENAI, **sizes)
    assert theirs == infer(tmp_path / "transformers", tiny_model, launcher, *PARITY, **sizes)
    assert max(row["turns"] for row in theirs) > 1


def test_sampled_scoring_is_seeded(tiny_model, tmp_path, launcher, server):
    settings = f"infer.server={{url: '{server.url}/v1', model: served}}", "score={rollouts: 4, temperature: 1}"
    first, second = (infer(tmp_path / name, tiny_model, launcher, *settings, runtime=OPENAI) for name in "ab")
    assert first == second
    assert len({row["text"] for row in first}) > len(first) / 2


@pytest.mark.parametrize(
    ("strategy", "lora", "ranks"),
    [case("ddp", "null", 1), case("ddp", "{}", 1), *(case(name, "null", 2) for name in ("ddp", *SHARDED))],
)
def test_training_samples_from_the_updated_weights(tiny_model, tmp_path, launcher, server, strategy, lora, ranks):
    """After the first case, each starts on a server that has the last one's weights, as a round does."""
    job = served_job(tmp_path, tiny_model, server.url, f"train.lora={lora}", *settings_of(strategy, tmp_path))
    assert_sampled_from_the_updated_weights(run_worker(job, tmp_path, Resources(None, ranks, threads=1), launcher))
    assert "Each step sends the server all weights, through /dev/shm." in (tmp_path / "job/worker.log").read_text()
    assert not [*tmp_path.glob("served-weights-*"), *Path("/dev/shm").glob("served-weights-*")]


def test_a_restart_in_mid_step_is_noticed_and_the_resumed_training_is_the_same(
    tiny_model, tmp_path, launcher, steady_server
):
    server, reloads = steady_server, []

    def restart_before_the_third_steps_rollouts(call):
        response = relayed(server, call)
        reloads.extend([call] * (call.path == "/resume"))
        if call.path == "/resume" and len(reloads) == 3:
            server.stop()
            server.start()
        return response

    # One request at a time, since a batch's make-up moves its floats.
    whole = served_job(tmp_path / "whole", tiny_model, server.url, "train.server.concurrency=1")
    run_worker(whole, tmp_path / "whole", launcher=launcher)
    with mock_server(restart_before_the_third_steps_rollouts) as relay:
        job = served_job(tmp_path, tiny_model, relay.url, "train.server.concurrency=1")
        with pytest.raises(RetryableError, match="no longer has the trainer's weights"):
            run_worker(job, tmp_path / "first", launcher=launcher)
        assert_sampled_from_the_updated_weights(run_worker(job, tmp_path / "second", launcher=launcher))
    assert len(reloads) == 4
    assert f"through {tmp_path}." in (tmp_path / "second/job/worker.log").read_text()  # A relay may be a tunnel.
    assert rows_of(TrainFolder(job.output).rollouts(3)) == rows_of(TrainFolder(whole.output).rollouts(3))


def texts_by_step(job):
    rows = rows_of(TrainFolder(job.output).rollouts(4))
    return [[(row["lag"], row["text"]) for row in rows if row["step"] == step] for step in range(4)]


def test_with_overlap_rollouts_are_one_step_behind_and_resume_on_other_ranks(
    tiny_model, tmp_path, launcher, steady_server
):
    server = steady_server

    def finished(name, *settings):
        job = served_job(tmp_path / name, tiny_model, server.url, *FOUR_STEPS, *settings)
        return run_worker(job, tmp_path / name, launcher=launcher), texts_by_step(job)

    steps, whole = finished("whole", "train.overlap=true")
    _, unmoved = finished("unmoved", "train.learning_rate=1e-12")
    assert [{lag for lag, _ in step} for step in whole] == [{0}, {1}, {1}, {1}]
    are_of_the_first_weights = [
        [text for _, text in a] == [text for _, text in b] for a, b in zip(whole, unmoved, strict=True)
    ]
    assert are_of_the_first_weights == [True, True, False, False]
    assert steps[0]["engine_gap"] < 1e-3 < 0.05 < steps[1]["engine_gap"]
    assert steps[1]["generation_seconds"] + steps[1]["update_seconds"] > steps[1]["step_seconds"]

    reloads = []

    def lose_the_third_weights(call):
        response = relayed(server, call)
        reloads.extend([call] * (call.path == "/resume"))
        if call.path == "/resume" and len(reloads) == 3:
            httpx.post(f"{server.url}/update_weight_version", json={"new_version": "another's"}, trust_env=False)
        return response

    with mock_server(lose_the_third_weights) as relay:
        settings = *FOUR_STEPS, "train.overlap=true", "recovery.checkpoint_minutes=0"
        job = served_job(tmp_path, tiny_model, relay.url, *settings)
        with pytest.raises(RetryableError, match="no longer has the trainer's weights"):
            run_worker(job, tmp_path / "first", launcher=launcher)
        run_worker(job, tmp_path / "second", Resources(None, 2, threads=1), launcher)
    assert len(reloads) == 4
    assert texts_by_step(job) == whole


def test_validation_sees_the_newest_weights_and_changes_no_rollout_under_overlap(
    tiny_model, tmp_path, launcher, steady_server
):
    def finished(name, *settings):
        job = served_job(tmp_path / name, tiny_model, steady_server.url, *FOUR_STEPS, *settings)
        job = job.model_copy(update={"validation": job.samples})
        return run_worker(job, tmp_path / name, launcher=launcher), TrainFolder(job.output)

    validating = "train.eval_steps=1", "select={rollouts: 2, temperature: 1}"
    _, plain = finished("plain", "train.overlap=true")
    steps, validated = finished("validated", "train.overlap=true", *validating)
    assert rows_of(validated.rollouts(4)) == rows_of(plain.rollouts(4))
    assert all({"validation", "validation/pass_at_2"} < step.keys() and step["entropy"] > 0 for step in steps)
    # The first update is the same with and without overlap.
    _, in_turn = finished("in turn", "train.steps=1", *validating)
    assert rows_of(validated.validation(1)) == rows_of(in_turn.validation(1))


def test_episodes_are_trained_on(tiny_model, tmp_path, launcher, server):
    job = served_job(tmp_path, tiny_model, server.url, *PARITY).model_copy(update={"longest_prompt_tokens": 200})
    steps = run_worker(job, tmp_path, launcher=launcher)
    assert steps[0]["turns"] > 1
    assert_sampled_from_the_updated_weights(steps)


@pytest.fixture(scope="module")
def lora_server(tiny_model, tmp_path_factory):
    with vllm_server(tiny_model, tmp_path_factory.mktemp("lora"), "--enable-lora", "--max-lora-rank", "16") as running:
        yield running


@pytest.mark.parametrize(("strategy", "ranks"), [case("ddp", 1), case("fsdp2", 2), case("zero3", 2)])
def test_a_lora_run_sends_the_model_once_and_then_its_adapter(
    tiny_model, tmp_path, launcher, lora_server, strategy, ranks
):
    paths = Counter()

    def counted(call):
        paths[call.path] += 1
        return relayed(lora_server, call)

    with mock_server(counted) as relay:
        settings = "train.lora={rank: 8, alpha: 24}", *settings_of(strategy, tmp_path)
        job = served_job(tmp_path, tiny_model, relay.url, *settings)
        assert_sampled_from_the_updated_weights(run_worker(job, tmp_path, Resources(None, ranks, threads=1), launcher))
    assert (paths["/collective_rpc"], paths["/v1/load_lora_adapter"]) == (1, 3)


def test_an_adapter_above_the_servers_rank_is_merged(tiny_model, tmp_path, launcher, lora_server):
    job = served_job(tmp_path, tiny_model, lora_server.url, "train.lora={rank: 32}")
    assert_sampled_from_the_updated_weights(run_worker(job, tmp_path, launcher=launcher))
    assert "sends the server all weights" in (tmp_path / "job/worker.log").read_text()


def test_overlap_works_with_an_adapter_and_tools(tiny_model, tmp_path, launcher, lora_server):
    job = served_job(
        tmp_path, tiny_model, lora_server.url, *PARITY, "train={engine: vllm-server, overlap: true, lora: {rank: 8}}"
    )
    steps = run_worker(job.model_copy(update={"longest_prompt_tokens": 200}), tmp_path, launcher=launcher)
    rows = rows_of(TrainFolder(job.output).rollouts(3))
    assert {(row["step"], row["lag"]) for row in rows} == {(0, 0), (1, 1), (2, 1)}
    assert min(step["turns"] for step in steps) > 1
    assert steps[0]["engine_gap"] < 1e-3 < 0.02 < steps[1]["engine_gap"]


@pytest.mark.loop
def test_a_steered_loop_overlaps(warm_shell, server):
    served = "train={engine: vllm-server, overlap: true, steps: 3}", f"train.server.url={server.url}"
    result = warm_shell.run("smoke", *served, "filter.policy=adaptive", "test.enabled=false")
    for number in (0, 1):
        rows = rows_of(TrainFolder(result.folder(number, "train")).rollouts(3))
        assert {(row["step"], row["lag"]) for row in rows} == {(0, 0), (1, 1), (2, 1)}


@pytest.mark.loop
def test_a_whole_loop_trains_on_the_servers_rollouts(warm_shell, server):
    result = warm_shell.run("smoke", "train.engine=vllm-server", f"train.server.url={server.url}", "test.enabled=false")
    for number in (0, 1):
        inputs = json.loads((result.folder(number, "train") / "key.json").read_text())["inputs"]
        assert inputs["runtime"]["engine"] == "vllm-server"
        assert server.url not in json.dumps(inputs)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"num_hidden_layers": 1}, BadInput, "serves another model"),
        ({"hidden_size": 128}, RetryableError, "must serve the architecture"),
    ],
    ids=["fewer-layers", "wider"],
)
def test_a_server_of_another_architecture_is_refused(tiny_model, tmp_path, launcher, server, change, error, cause):
    """It comes last: after weights of another shape, vLLM takes no others."""
    other = shutil.copytree(tiny_model, tmp_path / "model")
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(other, **change)).save_pretrained(other)
    with pytest.raises(error, match=cause):
        run_worker(served_job(tmp_path, other, server.url), tmp_path, launcher=launcher)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "smolvlm"])
def test_images_are_scored_and_trained_on(vision_model, tmp_path, launcher, family):
    rows = [row for row in mixed_rows(tmp_path) if "video" not in row]
    taken = Intake(tmp_path, vision_model(family), [*rows, {"image": "1.png", "prompt": "What?", "answer": [1, 2]}])
    ours = greedy_rollouts(taken, tmp_path / "ours", launcher)
    with vllm_server(taken.model, tmp_path, "--limit-mm-per-prompt", '{"image": 2, "video": 0}') as server:
        taken.overrides += (f"infer.server={{url: '{server.url}', model: served}}", f"train.server.url={server.url}")
        assert greedy_rollouts(taken, tmp_path / "theirs", launcher, runtime=OPENAI) == ours
        first, second = run_worker(taken.train_job(tmp_path, VARIED, MOVING, runtime=SERVER), tmp_path, None, launcher)
    # The second step shows the same pictures to another tower, so stale embeddings would open a gap too.
    assert second["kl"] > 0.05
    assert max(first["engine_gap"], second["engine_gap"]) < 1e-4


def test_a_vision_models_adapter_is_applied_and_overlaps(vision_model, tmp_path, launcher):
    taken = Intake(tmp_path, vision_model("qwen2_5_vl"), [row for row in mixed_rows(tmp_path) if "video" not in row])
    options = "--limit-mm-per-prompt", '{"image": 2, "video": 0}', "--enable-lora"
    with vllm_server(taken.model, tmp_path, *options) as server:
        settings = VARIED, MOVING, f"train.server.url={server.url}", "train={engine: vllm-server, lora: {rank: 8}}"

        def train(name, *more):
            (tmp_path / name).mkdir()
            job = taken.train_job(tmp_path / name, *settings, *more, runtime=SERVER)
            return run_worker(job, tmp_path / name, None, launcher)[1]

        in_turn, overlapped = train("in turn"), train("overlapped", "train.overlap=true")
    assert "sends the server its adapter" in (tmp_path / "in turn/job/worker.log").read_text()
    assert in_turn["engine_gap"] < 1e-4 < 0.02 < min(in_turn["kl"], overlapped["engine_gap"])


def test_a_server_that_resizes_images_again_is_told_how_not_to(vision_model, tmp_path, launcher):
    rows = [row for row in mixed_rows(tmp_path) if "images" in row]
    taken = Intake(tmp_path, vision_model("qwen2_5_vl"), rows, "media={min_image_pixels: 784, max_image_pixels: 1568}")

    def train(name, *options):
        with vllm_server(
            taken.model, tmp_path, "--limit-mm-per-prompt", '{"image": 2, "video": 0}', *options
        ) as server:
            job = taken.train_job(tmp_path, VARIED, MOVING, f"train.server.url={server.url}", runtime=SERVER)
            return run_worker(job, tmp_path / name, launcher=launcher)

    with pytest.raises(BadInput, match="makes other tokens") as refusal:
        train("plain")
    advised = shlex.split(str(refusal.value).partition("Start it with ")[2].removesuffix("."))
    assert max(step["engine_gap"] for step in train("advised", *advised)) < 1e-4
