"""PPO in real workers: over ranks and strategies, on video, and interrupted."""

import re
import signal
from dataclasses import replace
from functools import partial

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from common import USER_CODE, config_with, rows_of, run_worker, train_job, weights_of
from filterloop.data.prompts.codec import PromptCodec
from filterloop.data.prompts.replies import sft_tokens
from filterloop.errors import RetryableError
from filterloop.launch.protocol import Resources
from filterloop.launch.workers import Worker
from filterloop.models.score_models import load_score_model
from filterloop.models.shared_prompt import padded_inputs
from filterloop.records.checkpoints import Checkpoint, Critic, TrainFolder, TrialReport
from filterloop.records.intake import Splits
from filterloop.records.jobs import JobFolder, TrialJob
from filterloop.records.samples import read_samples, write_samples
from filterloop.store.hub import find_model
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.ppo import PtxExamples
from ppo_support import PPO, ptx_of, ptx_with_media, save_score_model, with_critic
from strategies import SHARDED, assert_same_update, case, settings_of, trapped_launcher
from traps import Traps

COMMON = (
    *PPO,
    "train={steps: 2, prompts_per_step: 3, order: pool, carry: {optimizer: true}, learning_rate: 0.0001}",
)
WAYS = {
    "passes": ("train={group_size: 2, micro_batch_tokens: 60, passes: 2, gradient_checkpointing: true}",),
    "lora": ("train={lora: {rank: 3}, share_prompt: false}",),
    "ungraded": (
        f"reward={USER_CODE}/patchy_reward.py:fails_on_odd_samples",
        "train.prompts_per_update=1",
        "grading.max_failed_share=1",
    ),
}


@pytest.fixture(scope="module")
def traps(tmp_path_factory):
    return Traps(tmp_path_factory.mktemp("traps"))


@pytest.fixture(scope="module")
def launcher(traps):
    with trapped_launcher(traps) as own:
        yield own


@pytest.fixture(scope="module")
def score_model(tiny_model, tmp_path_factory):
    return save_score_model(tiny_model, tmp_path_factory.mktemp("score-model"))


@pytest.fixture
def job_with(tiny_model, score_model, tmp_path_factory):
    def make(*overrides, with_ptx=False, **changes):
        folder = tmp_path_factory.mktemp("ppo")
        changes = {"samples": 4, "checkpoint": with_critic(tiny_model, score_model)} | changes
        if with_ptx:
            setting, field = ptx_of(folder)
            overrides, changes = (*overrides, setting), changes | field
        return train_job(folder, tiny_model, *COMMON, *overrides, **changes)

    return make


def train(job, launcher, processes=1):
    steps = run_worker(job, job.output.parent, Resources(processes=processes, threads=1), launcher)
    return TrainFolder(job.output), steps


def saved_weights(folder):
    return load_file(next(folder.glob("*.safetensors")))


def assert_same_training(found, expected, tolerance=1e-4):
    (output, steps), (expected_output, expected_steps) = found, expected
    last = len(expected_steps)
    assert rows_of(output.rollouts(last)) == rows_of(expected_output.rollouts(last))
    assert_same_update(output, expected_output, last, tolerance=tolerance)
    critic, expected_critic = (saved_weights(one.critic(last)) for one in (output, expected_output))
    assert critic.keys() == expected_critic.keys()
    assert torch.cat([(critic[name] - expected_critic[name]).flatten() for name in critic]).abs().mean() < 1e-7
    assert expected_steps[0]["critic_grad_norm"] > 0
    for step, expected_step in zip(steps, expected_steps, strict=True):
        for name in expected_step.keys() - {"throughput"}:
            if not name.endswith(("seconds", "idle")):
                assert step[name] == pytest.approx(expected_step[name], rel=10 * tolerance, abs=tolerance), name


@pytest.mark.parametrize(
    ("strategy", "way"),
    [
        case(strategy, way, slow=(strategy, way) not in {("ddp", "ungraded"), ("fsdp2", "lora")})
        for strategy in ("ddp", *SHARDED)
        for way in WAYS
    ],
)
def test_two_ranks_give_the_update_of_one(job_with, launcher, tmp_path, strategy, way):
    job = partial(job_with, *WAYS[way], with_ptx=way != "passes")
    assert_same_training(train(job(*settings_of(strategy, tmp_path)), launcher, processes=2), train(job(), launcher))


@pytest.mark.parametrize("strategy", [case("zero2"), case("fsdp2", slow=True)])
def test_so_they_do_if_one_has_a_ptx_example_too_long_to_share(job_with, launcher, tmp_path, strategy):
    def job(*settings):
        made = job_with("train.ppo.ptx.examples_per_update=5", *settings, with_ptx=True)
        first, *others = read_samples(file := Splits(made.ptx).file("train"))
        write_samples(file, [replace(first, answer="so " * made.longest_sequence), *others])
        return made

    assert_same_training(train(job(*settings_of(strategy, tmp_path)), launcher, processes=2), train(job(), launcher))


@pytest.mark.parametrize(
    ("strategy", "way"),
    [
        case("zero3", "{freeze_vision: true}"),
        case("zero3", "{}", slow=True),
        case("zero2", "{lora: {}}", slow=True),
        case("fsdp2", "{gradient_checkpointing: true}", slow=True),
    ],
)
def test_on_video_two_ranks_give_the_update_of_one(mixed_media, launcher, tmp_path, strategy, way):
    taken, runs = mixed_media("qwen2_vl"), []
    start = with_critic(taken.model, save_score_model(taken.model, tmp_path / "score-model"))
    ptx, field = ptx_with_media(tmp_path / "ptx", taken.model)
    for processes, compute in ((2, settings_of(strategy, tmp_path)), (1, [])):
        (folder := tmp_path / str(processes)).mkdir()
        job = taken.train_job(folder, *COMMON, f"train={way}", ptx, *compute, checkpoint=start, **field)
        runs.append(train(job, launcher, processes))
    assert_same_training(*runs, tolerance=1e-3)
    assert all(step["ptx_loss"] > 0 for step in runs[0][1])


@pytest.mark.parametrize(
    ("strategy", "lora", "processes"),
    [case("ddp", "null", 1), case("ddp", "{}", 2, slow=True), *(case(name, "null", 2, slow=True) for name in SHARDED)],
)
def test_four_steps_killed_after_two_end_as_an_unbroken_run(job_with, launcher, traps, strategy, lora, processes):
    settings = (f"train={{steps: 4, lora: {lora}}}", f"compute.strategy={strategy}", "recovery.checkpoint_minutes=0")
    unbroken, _ = train(job_with(*settings, with_ptx=True), launcher, processes)
    job = job_with(*settings, with_ptx=True)
    traps.arm("report", skip=2)
    first = JobFolder(job.output.parent / "first")
    worker = Worker("Training", job, first, Resources(None, processes, threads=1), launcher)
    traps.held(worker.has_finished).send_signal(signal.SIGKILL)
    traps.release()
    with pytest.raises(RetryableError, match="SIGKILL"):
        worker.wait()
    resumed, _ = train(job, launcher, processes)
    # Under DDP a rank that survives has the whole state, and may keep the step that the killed one was reporting.
    kept = "[23]" if (strategy, processes) == ("ddp", 2) else "2"
    assert re.search(f"continues after step {kept} of 4", JobFolder(job.output.parent / "job").log.read_text())
    assert weights_of(resumed.weights(4)) == weights_of(unbroken.weights(4))
    assert weights_of(resumed.critic(4)) == weights_of(unbroken.critic(4))


@pytest.mark.parametrize("lora", ["null", "{rank: 4}"])
def test_a_saved_critic_goes_on_where_it_was(job_with, launcher, tiny_model, lora):
    flat = (f"reward={USER_CODE}/rewards.py:flat", f"train={{lora: {lora}, ppo: {{kl_weight: 0, gae_lambda: 1}}}}")
    rates = "train={steps: 12, save_steps: 6, learning_rate: 1e-9, ppo: {critic_learning_rate: 0.0005}}"
    first, before = train(job_with(*flat, rates, checkpoint=with_critic(tiny_model)), launcher)
    assert before[-1]["value_loss"] < before[0]["value_loss"] / 4
    assert sorted(folder.name for folder in first.critic(6).parent.iterdir()) == ["step-000006", "step-000012"]
    saved = first.critic(12)
    critic = Critic(model=saved) if lora == "null" else Critic(model=tiny_model, adapter=saved, is_language_model=True)
    start = Checkpoint(model=tiny_model, critic=critic, optimizer=first.optimizer(12))
    second, after = train(job_with(*flat, checkpoint=start, round=1), launcher)
    assert after[0]["value_loss"] < before[0]["value_loss"] / 4
    counts = {key: int(count) for key, count in load_file(second.optimizer(2)).items() if key.endswith("/step")}
    assert {count for key, count in counts.items() if key.startswith("critic:")} == {14}


@pytest.mark.parametrize("strategy", [case("ddp"), *(case(name, slow=True) for name in SHARDED)])
def test_in_bfloat16_a_critics_adapter_and_head_stay_in_float32(job_with, launcher, score_model, strategy):
    job = job_with("train.lora={}", f"compute.strategy={strategy}", runtime={"dtype": "bfloat16"})
    output, _ = train(job, launcher)
    assert {weight.dtype for weight in saved_weights(output.critic(2)).values()} == {torch.float32}
    start, trained = (load_score_model(score_model, "float32") for _ in range(2))
    trained = PeftModel.from_pretrained(trained, output.critic(2))
    assert 0 < (trained.score.weight - start.score.weight).abs().max() < 1e-3


def test_with_ptx_the_loss_on_its_data_ends_lower(job_with, launcher, tiny_model):
    jobs = [job_with("train={steps: 6, learning_rate: 0.001}", with_ptx=is_on) for is_on in (True, False)]
    codec, samples = PromptCodec.for_job(jobs[0]), read_samples(Splits(jobs[0].ptx).file("train"))
    groups = [(codec.encode(sample), [sft_tokens(codec, sample, sample.answer)]) for sample in samples]

    def loss_of(folder):
        inputs, labels = padded_inputs(groups, torch.device("cpu"))
        return cross_entropy(AutoModelForCausalLM.from_pretrained(folder)(**inputs).logits.transpose(1, 2), labels)

    on, off = (loss_of(train(job, launcher)[0].weights(6)) for job in jobs)
    assert on < 0.7 * min(off, loss_of(tiny_model))


def test_ptx_takes_every_example_once_in_an_epoch_and_goes_on_in_the_next_round(job_with, tiny_model):
    def drawn(steps_before, steps):
        job = job_with("train={prompts_per_update: 2, passes: 2}", with_ptx=True)
        job = job.model_copy(update={"checkpoint": with_critic(tiny_model, steps=steps_before)})
        ptx = PtxExamples(job, Splits(job.ptx), PromptCodec.for_job(job), Ranks(job.runtime, job.output))
        return [sample.id for step in range(steps) for update in range(4) for sample in ptx.samples(step, update)]

    whole = drawn(0, 3)
    epochs = [tuple(whole[start : start + 5]) for start in range(0, 20, 5)]
    assert [len(set(epoch)) for epoch in epochs] == [5] * 4
    assert len(set(epochs)) > 1
    assert whole == drawn(0, 1) + drawn(1, 2)


def test_a_trial_counts_the_critic(job_with, launcher, tiny_model, score_model):
    job = job_with()
    trial = TrialJob(**{name: getattr(job, name) for name in TrialJob.model_fields if name != "kind"})
    train(trial, launcher)
    weights = [weight for model in (tiny_model, score_model) for weight in saved_weights(model).values()]
    assert TrialReport.read(trial.output).trained_bytes == sum(weight.nbytes for weight in weights)


@pytest.mark.slow
def test_the_model_learns_from_one_rollout_for_each_prompt(job_with, launcher, tiny_model):
    # The model cannot read its prompt, so the true spans would leave it only 0.07 to gain. This one span leaves more.
    reward = f"reward={USER_CODE}/rewards.py:near_one_span"
    settings = "train={steps: 100, prompts_per_step: 32, learning_rate: 0.003, ppo: {critic_learning_rate: 0.001}}"
    _, steps = train(job_with(reward, settings, samples=32, checkpoint=with_critic(tiny_model)), launcher)
    scores = [step["score"] for step in steps]
    assert sum(scores[-5:]) / 5 > sum(scores[:5]) / 5 + 0.1, scores


@pytest.mark.slow
def test_a_few_steps_with_real_weights(launcher, tmp_path):
    model = find_model(config_with("model=HuggingFaceTB/SmolLM2-135M-Instruct")).model
    settings = "train={steps: 3, prompts_per_step: 2, learning_rate: 1e-5, carry: {optimizer: false}}"
    output, steps = train(train_job(tmp_path, model, *COMMON, settings, checkpoint=with_critic(model)), launcher)
    assert abs(steps[0]["kl"]) < 1e-4 < abs(steps[2]["kl"]) < 1
    assert min(min(step["grad_norm"], step["critic_grad_norm"]) for step in steps) > 0
    assert output.report.shared_prompt
    assert load_score_model(output.critic(3), "float32")(torch.tensor([[1, 2]])).logits.isfinite().all()


@pytest.mark.slow
@pytest.mark.vllm
def test_vllm_samples_from_the_updated_actor(job_with, vllm):
    job = job_with("train={steps: 3, prompts_per_step: 4, learning_rate: 0.02}", runtime={"engine": "vllm"})
    steps = run_worker(job, job.output.parent, Resources(vllm.python, threads=1), vllm.launcher)
    # With stale weights, vLLM would be as far from the trainer as the trainer is from its first weights.
    assert min(step["kl"] for step in steps[1:]) > 0.05
    assert max(step["engine_gap"] for step in steps) < 1e-3
    assert min(step["critic_grad_norm"] for step in steps) > 0
