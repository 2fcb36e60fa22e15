"""A trainer's dealings with a mock of vLLM's server. test_vllm_server.py has a real one."""

import gc
from pathlib import Path
from shutil import rmtree

import pytest
import torch
from safetensors.torch import load_file

from common import train_job
from filterloop.data.prompts.codec import PromptCodec
from filterloop.engines.protocol import Request
from filterloop.engines.vllm import served_weights
from filterloop.engines.vllm import weights as vllm_weights
from filterloop.engines.vllm.served_weights import ServedWeights
from filterloop.engines.vllm.server import VllmServerEngine
from filterloop.errors import BadInput, RetryableError
from filterloop.records.media import MediaAccess
from filterloop.records.rollouts import Sampling
from mock_servers import Reply, mock_server

WEIGHTS = {"a": torch.ones(2, 3).T, "b": torch.arange(4.0), "c": torch.zeros(1)}
REQUEST = Request(0, [1, 2], [5], Sampling(temperature=1, top_p=1, top_k=0, max_tokens=4))


class MockVllm:
    def __init__(self):
        self.label, self.files, self.replies = "default", [], {}

    def __call__(self, call):
        if call.path in self.replies:
            return self.replies[call.path](call)
        if call.path == "/update_weight_version":
            self.label = call.body["new_version"]
        if call.path == "/collective_rpc":
            self.files = list(map(load_file, Path(call.body["kwargs"]["weights_path"]).glob("*.safetensors")))
        choice = {"index": 0, "finish_reason": "stop", "token_ids": [7], "logprobs": {"content": [{"logprob": -0.5}]}}
        return {"weight_version": self.label, "choices": [choice | {"weight_versions": [{"version": self.label}]}]}


@pytest.fixture
def vllm_mock():
    return MockVllm()


@pytest.fixture
def trainer(vllm_mock, tiny_model, tmp_path):
    """A folder's name gives the engine and the weights of a training in it."""

    def start(name, *overrides, **changes):
        (tmp_path / name).mkdir(exist_ok=True)
        job = train_job(tmp_path / name, tiny_model, f"train.server.url={server.url}", *overrides, **changes)
        engine = VllmServerEngine(job, PromptCodec.for_job(job))
        return engine, ServedWeights(job, engine.client)

    with mock_server(vllm_mock) as server:
        yield start


def test_weights_arrive_whole_and_leave_no_file(trainer, vllm_mock, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_weights, "_BYTES_IN_A_FILE", 32)
    _, weights = trainer("a", f"train.server.weights_folder={tmp_path}/fast")
    weights.send(WEIGHTS.items())
    assert len(vllm_mock.files) == 2
    arrived = {name: weight for file in vllm_mock.files for name, weight in file.items()}
    torch.testing.assert_close(arrived, WEIGHTS)
    assert not list((tmp_path / "fast").iterdir())


def test_shared_memory_is_freed_of_what_a_killed_training_was_sending(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(served_weights, "_SHARED_MEMORY", memory := tmp_path / "memory")
    monkeypatch.setattr(served_weights.shutil, "rmtree", lambda *arguments, **options: None)
    (_, killed), (_, alive) = (trainer(name, f"train.server.weights_folder={memory}") for name in ("killed", "alive"))
    killed.send(WEIGHTS.items())
    del killed
    gc.collect()
    alive.send(WEIGHTS.items())
    monkeypatch.setattr(served_weights.shutil, "rmtree", rmtree)
    assert len(list(memory.iterdir())) == 2
    parallel = {"nnodes": 2}
    assert trainer("next")[1].choose_folder({"vllm_config": {"parallel_config": parallel}}, 1) == tmp_path / "next"
    assert [Path(file.read_text()).parent.name for file in memory.glob("*/owner")] == ["alive"]


def test_rollouts_of_other_weights_are_never_trained_on(trainer, vllm_mock):
    engine, weights = trainer("a")
    engine.weights_label = weights.send(WEIGHTS.items())
    [(_, [completion])] = engine.generate([REQUEST])
    assert (completion.token_ids, completion.logprobs, weights.are_still_ours()) == ([7], [-0.5], True)
    vllm_mock.label = "default"
    assert not weights.are_still_ours()
    with pytest.raises(RetryableError, match="no longer has the trainer's weights"):
        list(engine.generate([REQUEST]))


@pytest.mark.parametrize(("status", "is_advised"), [(500, True), (503, False)])
def test_a_server_that_cannot_list_its_packages_is_explained(trainer, vllm_mock, status, is_advised):
    engine, _ = trainer("a", "train.server.retries=0")
    vllm_mock.replies["/server_info?config_format=json"] = lambda call: Reply(status, "a proxy answered 500")
    with pytest.raises(RetryableError, match=f"answered {status}") as raised:
        engine.require_fit_server()
    assert ("Install pip" in str(raised.value)) == is_advised


def test_a_second_training_gets_the_server_only_after_the_first_has_ended(trainer, vllm_mock, tmp_path):
    (_, first), (_, second) = trainer("first"), trainer("second")
    label = first.send(WEIGHTS.items())
    with pytest.raises(RetryableError, match=f"in use by the training in {tmp_path}/first"):
        second.send(WEIGHTS.items())
    assert vllm_mock.label == label
    del first
    gc.collect()
    assert second.send(WEIGHTS.items()) == vllm_mock.label != label


def test_of_two_trainings_that_send_at_once_neither_keeps_its_label(trainer, vllm_mock):
    vllm_mock.replies["/collective_rpc"] = lambda call: setattr(vllm_mock, "label", "the other's")
    with pytest.raises(RetryableError, match="from another client"):
        trainer("a")[1].send(WEIGHTS.items())
    assert vllm_mock.label == "disputed"


def test_a_server_that_was_started_otherwise_is_told_how(trainer, vllm_mock):
    engine, _ = trainer("a")
    served = {"logprobs_mode": "raw_logprobs", "dtype": "torch.float16", "max_model_len": 64, "quantization": "fp8"}
    replies = iter([Reply(404), {"vllm_config": {"model_config": served}}])
    vllm_mock.replies["/server_info?config_format=json"] = lambda call: next(replies)
    vllm_mock.replies["/inference/v1/generate"] = lambda call: Reply(404)
    with pytest.raises(BadInput, match="VLLM_SERVER_DEV_MODE=1"):
        engine.require_fit_server()
    with pytest.raises(BadInput, match=r"processed_logprobs.*--dtype float32.*--max-model-len 128.*quantization"):
        engine.require_fit_server()
    with pytest.raises(BadInput, match="--enable-scale-out"):
        list(engine.generate([REQUEST]))


@pytest.mark.parametrize("status", [500, 503])
def test_a_server_that_cannot_list_its_packages_is_told_how(trainer, vllm_mock, status, monkeypatch):
    monkeypatch.setattr("filterloop.server_client._FIRST_PAUSE_SECONDS", 0)
    vllm_mock.replies["/server_info?config_format=json"] = lambda call: Reply(status)
    with pytest.raises(RetryableError, match=f"answered {status}") as raised:
        trainer("a")[0].require_fit_server()
    assert ("uv on its PATH" in str(raised.value)) == (status == 500)


def test_video_is_refused_before_the_first_step(trainer):
    with pytest.raises(BadInput, match="the data holds video"):
        trainer("a", media=MediaAccess(most={"video": 1}))
