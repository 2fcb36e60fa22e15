"""How often a vision tower runs, and that keeping its features changes nothing."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

from built_models.vision_models import VISION_FAMILIES
from common import USER_CODE, infer_job, run_worker
from devices import NEEDS_A_GPU
from filterloop.data.prompts.codec import PromptCodec
from filterloop.launch.protocol import Resources
from filterloop.media.library import MediaLibrary
from filterloop.models.loading import autocast
from filterloop.models.towers import MediaInputs, Tower
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.chunks import ChunkQueue
from filterloop.records.rollouts import plan_groups
from filterloop.rewards.grader import Grader
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.policy import Policy
from filterloop.training.stepper import StepRunner
from media_files import Intake, mixed_rows

WAYS = {"all": "train={}", "frozen": "train.freeze_vision=true", "lora": "train.lora={}"}
each_family = pytest.mark.parametrize("family", VISION_FAMILIES)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_A_GPU)])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


@pytest.fixture
def tower_calls():
    """The list grows by one whenever any tower runs."""
    calls = []

    def count(module, arguments):
        if type(module).__name__.endswith(("PatchEmbed", "VisionEmbeddings")):
            calls.append(type(module))

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield calls


class Stage:
    """Load a policy as a new worker would, with its cache in `folder`."""

    def __init__(self, taken, folder, device, *overrides, dtype="float32", model=None):
        self.job = taken.train_job(folder, *overrides, runtime={"device": device, "dtype": dtype})
        changes = {"media": self.job.media.model_copy(update={"cache": folder / "cache"})}
        if model:
            changes |= {"checkpoint": Checkpoint(model=model), "tokenizer": model}
        self.job = self.job.model_copy(update=changes)
        self.vision = PromptCodec.for_job(self.job).vision
        self.policy = Policy(self.job, torch.device(device), self.vision)

    def logprobs(self, prompts):
        with autocast(self.job.runtime):
            return last_logprobs(self.policy.model, self.vision, prompts)


def last_logprobs(model, vision, prompts):
    """Return the log-probabilities of the token after each prompt, which has a row of its own."""
    rows = torch.nn.utils.rnn.pad_sequence([torch.tensor(prompt.tokens) for prompt in prompts], batch_first=True)
    media, order = MediaInputs(vision, prompts, model.device), range(len(prompts))
    positions = media.positions(order, torch.arange(rows.shape[1]).expand(len(rows), -1))
    rows = rows.to(model.device)
    output = model(input_ids=rows, attention_mask=torch.ones_like(rows), position_ids=positions, **media.pixels(order))
    return output.logits[order, [len(prompt.tokens) - 1 for prompt in prompts]].float().log_softmax(-1)


def with_gradients(logp, weights):
    return logp, dict(zip(weights, torch.autograd.grad(logp[:, 30].mean(), list(weights.values())), strict=True))


def distinct_media(prompts):
    return {(shown.medium, shown.view) for prompt in prompts for shown in prompt.media}


def forbid_pixels(monkeypatch):
    monkeypatch.setattr(MediaLibrary, "pixels", lambda *_: pytest.fail("pixels were read"))


@each_family
@pytest.mark.parametrize("way", WAYS)
def test_a_medium_is_seen_once_and_as_the_stock_model_sees_it(
    mixed_media, tmp_path, tower_calls, monkeypatch, device, family, way
):
    taken = mixed_media(family)
    prompts, media = taken.prompts * 2, len(distinct_media(taken.prompts))
    stage = Stage(taken, tmp_path, device, WAYS[way], "train.gradient_checkpointing=true")
    stock = Policy(stage.job, torch.device(device))
    expected = with_gradients(last_logprobs(stock.model.train(), taken.codec.vision, prompts), stock.trained)
    mergers = [gradient for name, gradient in expected[1].items() if "merger" in name or "connector" in name]
    assert way == "lora" or min(gradient.abs().max() for gradient in mergers) > 0
    stage.policy.model.train()
    tower_calls.clear()

    first = with_gradients(stage.logprobs(prompts), stage.policy.trained)
    torch.testing.assert_close(first, expected, atol=1e-4, rtol=1e-4)
    assert len(tower_calls) == media

    if way != "all":
        forbid_pixels(monkeypatch)
    second = with_gradients(stage.logprobs(prompts), stage.policy.trained)
    torch.testing.assert_close(second, expected, atol=1e-4, rtol=1e-4)
    assert len(tower_calls) == media * (2 if way == "all" else 1)


@each_family
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@torch.no_grad()
def test_no_bit_depends_on_who_filled_the_cache(mixed_media, tmp_path, tower_calls, device, family, dtype):
    taken = mixed_media(family)
    uncached = Stage(taken, tmp_path, device, WAYS["frozen"], "media.cache_gb=0", dtype=dtype)
    expected = uncached.logprobs(taken.prompts)
    # Under LoRA the weights are loaded in the compute type, as for inference, and not in float32.
    other = Stage(taken, tmp_path, device, WAYS["lora"], dtype=dtype)
    for prompt in reversed(taken.prompts):
        other.logprobs([prompt])
    assert len(tower_calls) == 2 * len(distinct_media(taken.prompts))
    tower_calls.clear()
    assert torch.equal(Stage(taken, tmp_path, device, WAYS["frozen"], dtype=dtype).logprobs(taken.prompts), expected)
    assert not tower_calls
    stock = AutoModelForImageTextToText.from_pretrained(taken.model).to(device)
    torch.testing.assert_close(expected, last_logprobs(stock, taken.codec.vision, taken.prompts), atol=0.2, rtol=0)


@torch.no_grad()
def test_whatever_changes_the_features_runs_the_tower_again(mixed_media, tmp_path, tower_calls, monkeypatch):
    taken = mixed_media("qwen2_5_vl")
    [shown] = (prompt := taken.prompts[0]).media

    def runs(model=None, dtype="float32", **changes):
        before = len(tower_calls)
        stage = Stage(taken, tmp_path, "cpu", WAYS["frozen"], dtype=dtype, model=model)
        stage.logprobs([replace(prompt, media=(replace(shown, **changes),))])
        return len(tower_calls) > before

    def edited(file, edit):
        folder = shutil.copytree(taken.model, tmp_path / file)
        edit(settings := json.loads((folder / file).read_text()))
        (folder / file).write_text(json.dumps(settings))
        return folder

    def moved(part):
        model = AutoModelForImageTextToText.from_pretrained(taken.model)
        next(model.get_submodule(part).parameters()).view(-1)[-1] += 1e-6
        model.save_pretrained(folder := shutil.copytree(taken.model, tmp_path / part))
        return folder

    assert runs()
    assert not runs()
    assert not runs(moved("model.visual.merger"))
    assert runs(moved("model.visual.blocks.1.mlp"))
    assert runs(edited("config.json", lambda config: config["vision_config"].update(window_size=112)))
    assert runs(edited("processor_config.json", lambda config: config["video_processor"].update(image_std=[1] * 3)))
    assert runs(dtype="bfloat16")
    assert runs(medium=taken.prompts[1].media[0].medium)
    assert runs(view=replace(shown.view, indices=(0, *shown.view.indices[:-1])))
    monkeypatch.setattr("filterloop.models.towers.version", lambda name: "another")
    assert runs()


@torch.no_grad()
def test_a_tower_with_a_trained_weight_is_not_cached_whatever_the_settings(mixed_media, tmp_path, tower_calls):
    taken = mixed_media("qwen2_vl")
    stage = Stage(taken, tmp_path, "cpu", WAYS["lora"])
    stage.logprobs(taken.prompts[:1])
    model = AutoModelForImageTextToText.from_pretrained(taken.model).requires_grad_(False)
    model.model.visual.blocks[0].attn.proj.requires_grad_()
    Tower(stage.job, stage.vision, model, model.device)
    last_logprobs(model, stage.vision, taken.prompts[:1])
    assert len(tower_calls) == 2


@torch.no_grad()
def test_features_stay_within_the_cache_and_are_made_again_if_damaged(mixed_media, tmp_path):
    taken = mixed_media("qwen3_vl")
    stage = Stage(taken, tmp_path, "cpu", WAYS["frozen"], "media.cache_gb=0.0002")
    expected = stage.logprobs(taken.prompts)
    files = list((tmp_path / "cache/frames").iterdir())
    assert sum(file.stat().st_size for file in files) <= 200_000
    assert 0 < sum(stage.policy.tower.has_seen(*one) for one in distinct_media(taken.prompts)) < 6
    for file in files:
        file.write_bytes(file.read_bytes()[:-50])
    assert torch.equal(stage.logprobs(taken.prompts[::-1]).flip(0), expected)


@pytest.mark.parametrize(("family", "way"), [("qwen2_5_vl", "frozen"), ("smolvlm", "lora")])
def test_one_run_of_the_tower_serves_training_and_the_next_worker(
    vision_model, tmp_path, launcher, tower_calls, device, family, way
):
    settings = ("train={passes: 2, group_size: 4, loss: {kl_weight: 0.1}}", f"reward={USER_CODE}/rewards.py:varied")
    taken = Intake(tmp_path, vision_model(family), mixed_rows(tmp_path), WAYS[way], *settings)
    runtime = {"device": device, "dtype": "bfloat16"}
    job = taken.train_job(tmp_path, runtime=runtime)
    with Grader(job.config.reward, job.config.grading) as grader:
        stepper = StepRunner(job, Ranks(job.runtime, tmp_path / "rendezvous"), grader)
        for step in range(2):
            assert stepper.learn(stepper.sample(stepper.requests(taken.samples, step), step), 1e-3)["grad_norm"] > 0
    assert len(tower_calls) == len(distinct_media(taken.prompts))
    stepper.policy.save(stepper.policy.weights_to_save(), saved := tmp_path / "saved", stepper.codec)

    # With every picture gone, the worker can only answer from the features.
    frames = [file for file in (tmp_path / "cache/frames").iterdir() if "features" not in np.load(file)]
    for file in [*frames, *tmp_path.glob("*.mp4"), *tmp_path.glob("*.png")]:
        file.unlink()
    checkpoint = Checkpoint(model=taken.model, adapter=saved) if way == "lora" else Checkpoint(model=saved)
    job = infer_job(tmp_path, taken.model, *taken.overrides, runtime=runtime, checkpoint=checkpoint, **taken.job_fields)
    queue = ChunkQueue(job.queue)
    queue.open()
    chunks = queue.post(plan_groups(taken.samples, "train", job.config.score, 2, (0,)), chunk_size=2)
    queue.close()
    run_worker(job, tmp_path, Resources(device=device), launcher)
    assert queue.finished() == set(chunks)
