"""PPO: a critic gives each token its advantage and learns beside the actor, and PTX mixes in supervised examples."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from filterloop.data.prompts.codec import PromptCodec
from filterloop.data.prompts.replies import sft_tokens
from filterloop.kernels.arrays import Ints
from filterloop.models.logprobs import completion_logprobs, untempered
from filterloop.models.score_models import completion_values
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.intake import Splits
from filterloop.records.jobs import LearningJob
from filterloop.records.rollouts import derive_seed
from filterloop.records.samples import Sample, read_samples
from filterloop.rollouts.groups import Group, Trajectory
from filterloop.rollouts.micro_batches import Example, MicroBatch, micro_batches
from filterloop.training.distributed.protocol import Forward
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.learner import Learner, finite
from filterloop.training.losses import critic_loss
from filterloop.training.passes import Loss, Sums
from filterloop.training.policy import CriticModel, Policy


class PpoLearner(Learner):
    critic: CriticModel
    _token_means = (*Learner._token_means, "advantage", "value", "value_clipped")
    _update_means: tuple[str, ...] = ("loss", "value_loss")

    def __init__(self, job: LearningJob, policy: Policy, ranks: Ranks, codec: PromptCodec) -> None:
        super().__init__(job, policy, ranks, codec.vision)
        critic = job.checkpoint.critic
        assert critic is not None
        start = Checkpoint(model=critic.model, adapter=critic.adapter)
        self.critic = CriticModel(job, start, ranks.device, codec.vision, new_head=critic.is_language_model)
        self.optimizer.store_too("critic", self.critic.strategy, list(self.critic.trained))
        self._ptx = PtxExamples(job, Splits(job.ptx), codec, ranks) if job.ptx else None
        self._actor_share = 0.5 if self._ptx else 1.0
        if self._ptx:
            self._update_means += ("ptx_loss",)
        if not self.why_not_shared and (why := self._why_it_cannot_share(self.critic)):
            self.why_not_shared = f"of the critic: {why}"

    def _counted_tokens(self, group: Group) -> list[int]:
        """Without a reward there is no return, so a rollout that was not graded counts nowhere."""
        counts = super()._counted_tokens(group)
        return [0 if rollout.reward is None else count for rollout, count in zip(group.rollouts, counts, strict=True)]

    def _examples_of(self, group: Group, weights: Sequence[float]) -> list[Example]:
        return [
            Example(group.prompt, trajectory, 0.0, weight, group.media, reward)
            for trajectory, reward, weight in zip(group.trajectories, self._rewards(group), weights, strict=True)
            if weight and reward is not None
        ]

    @torch.no_grad()
    def _note_before_updates(self, updates: list[list[MicroBatch]]) -> None:
        super()._note_before_updates(updates)
        for batch in (batch for update in updates for batch in update):
            batch.old_values = self._values(self.critic.strategy.forward, batch)

    def _update(
        self, update: list[MicroBatch], done: int, learning_rate: float, seed_parts: tuple[int, int]
    ) -> tuple[list[Sums], dict[str, float]]:
        sums = self._passes.accumulate(self._policy, (update[done:], self._policy_loss), *self._ptx_parts(seed_parts))
        # The actor goes first, since its optimizer's count tells whether the weights are those of a whole step.
        norms = {"grad_norm": finite(self.optimizer.step(learning_rate))}
        sums += self._passes.accumulate(self.critic, (update, self._critic_loss))
        norm = self.critic.strategy.step(self._settings.ppo.critic_learning_rate or self._settings.learning_rate)
        return sums, norms | {"critic_grad_norm": finite(norm, "The critic's", "train.ppo.critic_learning_rate")}

    def _policy_loss(self, model: Forward, batch: MicroBatch) -> tuple[Tensor, Sums]:
        logp, entropy = self._logprobs_and_entropy(model, batch)
        loss, sums = self._loss.actor(logp, batch, self._settings.ppo, entropy)
        return self._actor_share * loss, sums

    def _ptx_parts(self, seed_parts: tuple[int, int]) -> list[tuple[list[MicroBatch], Loss]]:
        if not self._ptx:
            return []
        examples = self._ptx.examples(*seed_parts)
        # Sharing was checked only up to the length of a rollout, and an attention window may end beyond that.
        lengths = [len(example.prompt) + len(example.trajectory.token_ids) for example in examples]
        # All ranks decide alike, since the two paths give gradients in different orders.
        shared = not self.why_not_shared and max(self._ranks.all_gather(lengths)) <= self._longest_sequence

        def loss_of(model: Forward, batch: MicroBatch) -> tuple[Tensor, Sums]:
            loss, sums = ptx_loss(self._passes.run(completion_logprobs, untempered(model), batch, shared=shared), batch)
            return self._actor_share * self._settings.ppo.ptx.weight * loss, sums

        batches = micro_batches(examples, self._settings.micro_batch_tokens, shared=shared)
        return [(self._passes.with_placeholders(self._policy, [batches])[0], loss_of)]

    def _critic_loss(self, model: Forward, batch: MicroBatch) -> tuple[Tensor, Sums]:
        return critic_loss(self._values(model, batch), batch, self._settings.ppo)

    def _values(self, model: Forward, batch: MicroBatch) -> Tensor:
        return self._token_outputs(completion_values, model, batch)


class PtxExamples:
    """Supervised examples for the actor, in shuffled epochs across rounds. The position follows from the step alone."""

    def __init__(self, job: LearningJob, splits: Splits, codec: PromptCodec, ranks: Ranks) -> None:
        settings = job.config.train
        self._job, self._codec, self._ranks = job, codec, ranks
        self._samples = read_samples(splits.file("train"))
        prompts_per_update = min(settings.prompts_per_update or settings.prompts_per_step, settings.prompts_per_step)
        self._per_update = settings.ppo.ptx.examples_per_update or prompts_per_update
        self._updates_per_step = settings.passes * -(-settings.prompts_per_step // prompts_per_update)
        if codec.vision:
            codec.vision.library.look_also_in(
                settings.ppo.ptx.as_data(job.config.data).media_folders(), splits.media_bundle
            )

    def samples(self, steps_done: int, update: int) -> list[Sample]:
        """Return an update's samples, for all ranks together."""
        first = ((self._job.checkpoint.steps + steps_done) * self._updates_per_step + update) * self._per_update
        count = len(self._samples)
        places = (divmod(place, count) for place in range(first, first + self._per_update))
        return [self._samples[_order(count, self._job.config.seed, epoch)[place]] for epoch, place in places]

    def examples(self, steps_done: int, update: int) -> list[Example]:
        """Return this rank's examples, weighted for the mean over the reply tokens of all ranks."""
        shard = self._ranks.shard(self.samples(steps_done, update))
        replies = [sft_tokens(self._codec, sample, sample.answer) for sample in shard]
        weight = 1 / sum(self._ranks.all_gather(list(map(len, replies))))
        return [
            Example(prompt.tokens, Trajectory(reply), 0.0, weight, prompt.media)
            for prompt, reply in zip(map(self._codec.prompt, shard), replies, strict=True)
        ]


def ptx_loss(logp: Tensor, batch: MicroBatch) -> tuple[Tensor, dict[str, float]]:
    loss = batch.weighted_sum(-logp)
    return loss, {"ptx_loss": float(loss.detach()), "computed_tokens": float(len(logp))}


@lru_cache(maxsize=1)
def _order(count: int, seed: int, epoch: int) -> Ints:
    return np.random.default_rng(derive_seed(seed, "ptx", epoch)).permutation(count)
