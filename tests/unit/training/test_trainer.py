from statistics import stdev

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from common import USER_CODE, config_with, rows_of, run_worker, timeline_samples, train_job
from filterloop.config.training import ScheduleConfig
from filterloop.errors import BadInput, StageFailed
from filterloop.launch.protocol import Resources
from filterloop.records.checkpoints import Checkpoint, TrainFolder, TrainReport
from filterloop.records.samples import write_samples
from filterloop.training.policy import Policy
from filterloop.training.schedule import learning_rate_factor, step_batches

VARIED = f"reward={USER_CODE}/rewards.py:varied"


@pytest.fixture
def train(tiny_model, launcher, tmp_path_factory):
    def run(*overrides, processes=1, **changes):
        folder = tmp_path_factory.mktemp("train")
        job = train_job(folder, tiny_model, *overrides, **changes)
        return TrainFolder(job.output), run_worker(job, folder, Resources(processes=processes, threads=1), launcher)

    return run


def flat(path, containing=""):
    return torch.cat(
        [tensor.flatten() for name, tensor in sorted(load_file(path).items()) if name.endswith(containing)]
    )


def test_every_epoch_trains_every_sample_with_a_short_last_batch():
    settings = config_with("train.epochs=2", "train.prompts_per_step=4").train
    batches = list(step_batches(range(10), settings, seed=1, round_number=0))
    assert [len(batch) for batch in batches] == [4, 4, 2] * 2
    first, second = ([sample for batch in epoch for sample in batch] for epoch in (batches[:3], batches[3:]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert list(step_batches(range(10), settings, seed=1, round_number=1)) != batches
    assert settings.saved_steps(10) == [3, 6]


def test_a_round_of_steps_goes_round_the_pool_in_order_if_asked():
    settings = config_with("train={steps: 5, prompts_per_step: 2, order: pool, save_steps: 2}").train
    assert list(step_batches("abc", settings, 1, 0)) == [["a", "b"], ["c"], ["a", "b"], ["c"], ["a", "b"]]
    assert settings.saved_steps(3) == [2, 4, 5]


@pytest.mark.parametrize(
    ("settings", "steps"),
    [("checkpoint: latest", []), ("eval_steps: 3", [3, 6]), ("eval_steps: 3, checkpoint: best", [3, 4, 6, 7])],
)
def test_the_steps_that_are_validated(settings, steps):
    assert config_with(f"train={{steps: 7, save_steps: 4, {settings}}}").train.validated_steps(3) == steps


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ({"kind": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"kind": "linear", "total_steps": 20}, [1, 0.95, 0.9, 0.85]),
        ({"kind": "cosine", "warmup_steps": 2}, [0.5, 1, 1, 0.5]),
        ({"warmup_steps": 3}, [1 / 3, 2 / 3, 1, 1]),
    ],
)
def test_schedules(schedule, factors):
    assert [learning_rate_factor(step, 4, ScheduleConfig(**schedule)) for step in range(4)] == pytest.approx(factors)


def test_the_model_learns(train):
    # With smaller groups or a higher rate, a rounding error decides whether it collapses.
    output, steps = train("train={steps: 30, group_size: 32, learning_rate: 0.0004}", samples=1)
    scores = [step["score"] for step in steps]
    assert sum(scores[-5:]) / 5 > sum(scores[:5]) / 5 + 0.1
    assert len(rows_of(output.rollouts(30))) == 30 * 32
    assert TrainReport.read(output.report_file).shared_prompt


@pytest.mark.parametrize(
    ("overrides", "samples", "skipped"),
    [
        ([VARIED, "train.loss.kl_weight=0.1", "train.passes=2"], 5, 0),
        ([f"reward={USER_CODE}/rewards.py:flat_on_odd_samples", "train.micro_batch_tokens=60"], 6, 3),
        ([VARIED, "train={lora: {}, prompts_per_update: 1, gradient_checkpointing: true}"], 3, 0),
        ([VARIED, "train.prompts_per_step=2"], 3, 0),
    ],
    ids=["uneven", "one-rank-has-only-equal-rewards", "lora-with-idle-ranks", "short-last-batch"],
)
def test_two_ranks_give_the_update_of_one(train, tiny_model, overrides, samples, skipped):
    common = ["train={order: pool, carry: {optimizer: true}, max_grad_norm: null}", *overrides]
    (one, steps), (two, their_steps) = (train(*common, samples=samples, processes=count) for count in (1, 2))
    last = len(steps)
    assert rows_of(one.rollouts(last)) == rows_of(two.rollouts(last))
    assert steps[0]["skipped_groups"] == their_steps[0]["skipped_groups"] == skipped
    # Adam's update hides the gradient's size, which its first moment shows.
    gradient, their_gradient = (flat(output.optimizer(last), "exp_avg") for output in (one, two))
    assert (gradient - their_gradient).norm() < 1e-4 * gradient.norm()
    weights, their_weights = (flat(next(output.weights(last).glob("*.safetensors"))) for output in (one, two))
    assert (weights - their_weights).abs().mean() < 1e-7


def test_two_ranks_that_sample_in_bfloat16_still_exchange_their_gradients(train):
    settings = "train={order: pool, carry: {optimizer: true}, max_grad_norm: null}"
    outputs = [
        train(VARIED, settings, samples=4, processes=count, runtime={"dtype": "bfloat16"})[0] for count in (1, 2)
    ]
    gradient, their_gradient = (flat(output.optimizer(1), "exp_avg") for output in outputs)
    assert (gradient - their_gradient).norm() < 0.05 * gradient.norm()


def test_groups_with_nothing_to_teach_cost_no_pass(train, tiny_model):
    output, [step] = train(f"reward={USER_CODE}/rewards.py:flat", samples=4)
    assert (step["skipped_groups"], step["trained_tokens"]) == (4, 0)
    assert torch.equal(flat(output.weights(1) / "model.safetensors"), flat(tiny_model / "model.safetensors"))


def test_entropy_and_the_rewards_spread_cover_the_skipped_groups_of_all_ranks(train):
    settings = "train={prompts_per_step: 8, group_size: 64, temperature: 1.5}"
    _, [exact] = train(VARIED, settings, "train.loss.entropy_weight=0.01")
    output, [step] = train(f"reward={USER_CODE}/rewards.py:flat_on_odd_samples", settings, processes=2)
    _, [untrained] = train(f"reward={USER_CODE}/rewards.py:flat", settings)
    assert (step["skipped_groups"], untrained["skipped_groups"], untrained["reward_std"]) == (4, 8, 0)
    assert step["entropy"] == pytest.approx(untrained["entropy"], rel=1e-4)
    assert step["entropy"] == pytest.approx(exact["entropy"], rel=0.05)
    assert step["reward_std"] == pytest.approx(stdev(row["reward"] for row in rows_of(output.rollouts(1))))


@pytest.mark.parametrize("lora", ["null", "{rank: 4}"])
def test_what_is_carried_between_rounds(train, tiny_model, lora):
    common = [VARIED, f"train.lora={lora}", "train={steps: 2, learning_rate: 0.01, loss: {kl_weight: 0.01, kl: abs}}"]
    common += ["train={schedule: {kind: linear, total_steps: 8}, carry: {optimizer: true}}"]
    first, _ = train(*common)
    weights = {"model": tiny_model, "adapter": first.weights(2)} if lora != "null" else {"model": first.weights(2)}
    start = Checkpoint(**weights, steps=2)
    reset, reset_steps = train(*common, round=1, checkpoint=start, reference=start)
    carried, carried_steps = train(
        *common,
        "train.carry.schedule=true",
        round=1,
        checkpoint=start.model_copy(update={"optimizer": first.optimizer(2)}),
    )
    assert (reset_steps[0]["learning_rate"], carried_steps[0]["learning_rate"]) == pytest.approx((0.01, 0.0075))
    assert reset_steps[0]["kl"] < 1e-5 < 1e-2 < min(reset_steps[1]["kl"], carried_steps[0]["kl"])
    assert [set(flat(output.optimizer(2), "step").tolist()) for output in (reset, carried)] == [{2}, {4}]
    assert AutoModelForCausalLM.from_pretrained(carried.weights(2))(torch.tensor([[1]])).logits.isfinite().all()


def test_merged_weights_make_a_plain_model_that_equals_the_adapted_one(tiny_model, tmp_path):
    policy = Policy(train_job(tmp_path, tiny_model, "train.lora={}"), torch.device("cpu"))
    for weight in policy.trained.values():
        weight.data.normal_(0, 0.05)
    plain, tokens = AutoModelForCausalLM.from_pretrained(tiny_model), torch.tensor([[3, 4, 5]])
    assert not torch.allclose(plain(tokens).logits, policy.model(tokens).logits, atol=0.01)
    assert not plain.load_state_dict(dict(policy.checkpoint_weights()), strict=False).unexpected_keys
    torch.testing.assert_close(plain(tokens).logits, policy.model(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("lora", ["null", "{}"])
def test_training_in_bfloat16_keeps_trained_weights_in_float32(train, lora):
    output, [step] = train(
        VARIED, f"train.lora={lora}", "train.loss.kl_weight=0.1", samples=2, runtime={"dtype": "bfloat16"}
    )
    assert step["grad_norm"] > 0
    assert TrainReport.read(output.report_file).shared_prompt
    assert flat(next(output.weights(1).glob("*.safetensors"))).dtype == torch.float32


def test_each_checkpoint_can_be_validated_by_all_ranks(train, tmp_path):
    write_samples(tmp_path / "validation", timeline_samples(3, "validation"))
    output, _ = train(
        "train={steps: 2, save_steps: 1, checkpoint: best}", validation=tmp_path / "validation", processes=2
    )
    for step in (1, 2):
        found = [(row["sample_id"], row["step"]) for row in rows_of(output.validation(step))]
        assert found == [(f"validation-{index}", step) for index in range(3)]


def test_without_eval_steps_no_reported_score_depends_on_select_sets(train, tmp_path):
    write_samples(file := tmp_path / "validation", timeline_samples(1, "a") + timeline_samples(1, "b"))
    _, steps = train("train={steps: 1, checkpoint: best}", "select.sets=[a]", validation=file)
    assert {"validation", "validation/a", "validation/b"} - steps[-1].keys() == {"validation"}


def test_a_grader_that_is_down_fails_the_training(train):
    with pytest.raises(StageFailed, match=r"could not be graded.*the judge is down"):
        train(f"reward={USER_CODE}/rewards.py:always_fails", processes=2)


def test_lora_on_layers_that_do_not_exist_is_bad_input(train):
    with pytest.raises(BadInput, match=r"train\.lora\.modules"):
        train("train.lora.modules=[nothing]")
