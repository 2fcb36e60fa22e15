"""The trainer against PPO written from its definition, on stock models and padded batches."""

from dataclasses import dataclass

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from common import train_job
from filterloop.config.task import PromptConfig
from filterloop.data.prompts.codec import PromptCodec
from filterloop.data.prompts.replies import sft_tokens
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.intake import Splits
from filterloop.records.rollouts import Rollout
from filterloop.records.samples import read_samples
from filterloop.rollouts.groups import Group, Trajectory
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.policy import Policy
from filterloop.training.ppo import PpoLearner
from ppo_support import PPO, ptx_of, save_score_model, save_shaken_model, with_critic

KL, REWARD_CLIP, GAMMA, LAMBDA, VALUE_CLIP, TEMPERATURE = 0.3, 2, 0.9, 0.8, 0.05, 0.7
SETTINGS = (
    f"train.ppo={{kl_weight: {KL}, reward_clip: {REWARD_CLIP}, gamma: {GAMMA}, gae_lambda: {LAMBDA}}}",
    f"train={{passes: 2, temperature: {TEMPERATURE}, learning_rate: 0.001, ppo: {{value_clip: {VALUE_CLIP}}}}}",
)
# Each prompt with its completions and their rewards.
STEP = [
    ([11, 12, 13, 14, 15, 16], [([21, 22, 23], 1.0), ([24], -0.5), ([25, 26], None)]),
    ([31], [([32, 33, 34, 35, 36, 37], 5.0)]),
    ([41, 42], [([43, 44], None)]),
    ([51, 52, 53], [([54, 55, 56, 57], 0.0)]),
]


def group_of(prompt, answers):
    def rollout(tokens, reward):
        return Rollout("a", "train", "train", None, 0, "", 0, "", "stop", len(prompt), len(tokens), {}, reward, 0, None)

    return Group(prompt, [Trajectory(tokens) for tokens, _ in answers], [rollout(*answer) for answer in answers])


@dataclass
class Snapshot:
    weights: dict
    gradients: dict


def record_updates(trained):
    seen, step = [], trained.strategy.step

    def recording(rate):
        weights = trained.trained.items()
        seen.append(Snapshot({n: w.detach().clone() for n, w in weights}, {n: w.grad.clone() for n, w in weights}))
        return step(rate)

    trained.strategy.step = recording
    return seen


class PlainPpo:
    def __init__(self, actor, reference, critic, side):
        self.actor, self.reference = map(AutoModelForCausalLM.from_pretrained, (actor, reference))
        self.critic = AutoModelForSequenceClassification.from_pretrained(critic)
        graded = [(prompt, *answer) for prompt, answers in STEP for answer in answers if answer[1] is not None]
        width = 2 + max(len(prompt) + len(tokens) for prompt, tokens, _ in graded)

        def padded(row):
            return [0] * (width - len(row)) + row if side == "left" else row + [0] * (width - len(row))

        self.ids = torch.tensor([padded(prompt + tokens) for prompt, tokens, _ in graded])
        self.mask = torch.tensor([padded([0] * len(prompt) + [1] * len(tokens)) for prompt, tokens, _ in graded])[:, 1:]
        real = (self.ids > 0).long()
        self.inputs = {"input_ids": self.ids, "attention_mask": real, "position_ids": (real.cumsum(1) - 1).clamp(min=0)}
        with torch.no_grad():
            self.old_logp, self.old_values = self.logp(self.actor), self.values()
            self.advantages = self.gae([reward for *_, reward in graded])

    def logp(self, model):
        logits = model(**self.inputs).logits[:, :-1] / TEMPERATURE
        return logits.log_softmax(-1).gather(2, self.ids[:, 1:, None])[..., 0]

    def values(self):
        return self.critic.score(self.critic.model(**self.inputs).last_hidden_state)[:, :-1, 0]

    def gae(self, scores):
        rewards, advantages = -KL * (self.old_logp - self.logp(self.reference)), torch.zeros_like(self.old_logp)
        for row, score in enumerate(scores):
            places = self.mask[row].nonzero()[:, 0].tolist()
            rewards[row, places[-1]] += score
            next_value = next_advantage = 0
            for place in reversed(places):
                value = self.old_values[row, place]
                surprise = rewards[row, place].clamp(-REWARD_CLIP, REWARD_CLIP) + GAMMA * next_value - value
                next_value, next_advantage = value, surprise + GAMMA * LAMBDA * next_advantage
                advantages[row, place] = next_advantage
        return advantages

    def mean(self, terms):
        return ((terms * self.mask).sum(1) / self.mask.sum(1)).mean()

    def actor_loss(self):
        ratio = ((self.logp(self.actor) - self.old_logp) * self.mask).exp()
        return -self.mean(torch.min(ratio * self.advantages, ratio.clamp(0.8, 1.2) * self.advantages))

    def critic_loss(self):
        values, returns = self.values(), self.advantages + self.old_values
        clipped = self.old_values + (values - self.old_values).clamp(-VALUE_CLIP, VALUE_CLIP)
        return self.mean(torch.max((values - returns) ** 2, (clipped - returns) ** 2)) / 2


def assert_same_gradients(updates, model, loss_of):
    """Returns the mean loss."""
    losses = []
    for update in updates:
        assert not model.load_state_dict(update.weights, strict=False).unexpected_keys
        losses.append(loss_of())
        names, weights = zip(*model.named_parameters(), strict=True)
        expected = torch.cat([part.flatten() for part in torch.autograd.grad(losses[-1], weights)])
        found = torch.cat([update.gradients[name].flatten() for name in names])
        assert (found - expected).norm() < 1e-4 * expected.norm()
    assert len(losses) == 2
    return torch.stack(losses).mean().item()


@pytest.fixture(scope="module")
def models(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return tiny_model, save_shaken_model(tiny_model, folder / "reference"), save_score_model(tiny_model, folder / "rm")


def learner_for(folder, models, *overrides, **changes):
    actor, reference, critic = models
    start = {"checkpoint": with_critic(actor, critic), "reference": Checkpoint(model=reference)}
    job = train_job(folder, actor, *PPO, *SETTINGS, *overrides, **start | changes)
    policy = Policy(job, torch.device("cpu"))
    learner = PpoLearner(job, policy, Ranks(job.runtime, folder), PromptCodec.for_job(job))
    return learner, record_updates(policy), record_updates(learner.critic)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("tokens", [4, 8192])
@pytest.mark.parametrize("shared", ["true", "false"])
def test_losses_and_gradients_are_those_of_the_definition_however_rows_are_padded(
    models, tmp_path, side, tokens, shared
):
    batching = f"train={{share_prompt: {shared}, micro_batch_tokens: {tokens}}}"
    learner, of_actor, of_critic = learner_for(tmp_path, models, batching)
    metrics = learner.learn([group_of(*group) for group in STEP], 0.001)
    plain = PlainPpo(*models, side)
    assert (learner.why_not_shared is None) == (shared == "true")
    assert min(metrics["clipped"], metrics["value_clipped"]) > 0
    assert metrics["loss"] == pytest.approx(assert_same_gradients(of_actor, plain.actor, plain.actor_loss), abs=1e-4)
    value_loss = assert_same_gradients(of_critic, plain.critic, plain.critic_loss)
    assert metrics["value_loss"] == pytest.approx(value_loss, abs=1e-4)
    for name, expected in (("value", plain.old_values), ("advantage", plain.advantages)):
        assert metrics[name] == pytest.approx(expected[plain.mask > 0].mean().item(), abs=1e-4)
    passes, models_trained = 2, 2
    assert (metrics["skipped_groups"], metrics["trained_tokens"]) == (1, passes * models_trained * plain.mask.sum())


@pytest.mark.parametrize("longest_prompt", [6, 200], ids=["padded", "packed"])
def test_with_ptx_the_actor_follows_half_of_its_loss_and_sixteen_cross_entropies(models, tmp_path, longest_prompt):
    setting, field = ptx_of(tmp_path, count=3)
    settings = setting, "train={micro_batch_tokens: 100, ppo: {ptx: {examples_per_update: 3}}}"
    learner, of_actor, of_critic = learner_for(
        tmp_path, models, *settings, **field, longest_prompt_tokens=longest_prompt
    )
    metrics = learner.learn([group_of(*group) for group in STEP], 0.001)
    plain, codec = PlainPpo(*models, "right"), PromptCodec(models[0], PromptConfig(), trust_remote_code=False)
    samples, entropies = read_samples(Splits(field["ptx"]).file("train")), []

    def mixed_loss():
        total = count = 0
        for sample in samples:
            prompt, reply = codec.encode(sample), sft_tokens(codec, sample, sample.answer)
            labels = torch.tensor([[-100] * len(prompt) + reply])
            total += len(reply) * plain.actor(torch.tensor([prompt + reply]), labels=labels).loss
            count += len(reply)
        entropies.append(total.item() / count)
        return (plain.actor_loss() + 16 * total / count) / 2

    assert_same_gradients(of_actor, plain.actor, mixed_loss)
    assert_same_gradients(of_critic, plain.critic, plain.critic_loss)
    assert metrics["ptx_loss"] == pytest.approx(sum(entropies) / 2, rel=1e-4)


def test_a_step_with_no_grade_moves_neither_model(models, tmp_path):
    actor, _, critic = models
    job = train_job(tmp_path, actor, *PPO, checkpoint=with_critic(actor, critic))
    learner = PpoLearner(job, Policy(job, torch.device("cpu")), Ranks(job.runtime, tmp_path), PromptCodec.for_job(job))
    before = {name: shard.values.clone() for name, shard in learner.optimizer.own_weights().items()}
    metrics = learner.learn([group_of(*STEP[2])], 0.1)
    assert (metrics["trained_tokens"], metrics["grad_norm"], metrics["critic_grad_norm"]) == (0, 0, 0)
    after = {name: shard.values for name, shard in learner.optimizer.own_weights().items()}
    torch.testing.assert_close(after, before, rtol=0, atol=0)
