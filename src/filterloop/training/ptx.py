"""PTX: supervised examples that are mixed into the actor's updates, so that it keeps what they teach."""

from functools import lru_cache

import numpy as np
from torch import Tensor

from filterloop.data.prompts.codec import PromptCodec
from filterloop.data.prompts.replies import taught_tokens
from filterloop.kernels.arrays import Ints
from filterloop.records.intake import Splits
from filterloop.records.jobs import LearningJob
from filterloop.records.rollouts import derive_seed
from filterloop.records.samples import Sample, read_samples
from filterloop.rollouts.groups import Trajectory
from filterloop.rollouts.micro_batches import Example, MicroBatch
from filterloop.training.distributed.ranks import Ranks


class PtxExamples:
    """The examples come in shuffled epochs that run on across rounds. The position follows from the step alone."""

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
        """Returns an update's samples, for all ranks together."""
        first = ((self._job.checkpoint.steps + steps_done) * self._updates_per_step + update) * self._per_update
        count = len(self._samples)
        places = (divmod(place, count) for place in range(first, first + self._per_update))
        return [self._samples[_order(count, self._job.config.seed, epoch)[place]] for epoch, place in places]

    def examples(self, steps_done: int, update: int) -> list[Example]:
        """Returns this rank's examples, weighted for the mean over the reply tokens of all ranks."""
        mine = self._ranks.shard(self.samples(steps_done, update))
        replies = [taught_tokens(self._codec, sample, sample.answer) for sample in mine]
        weight = 1 / sum(self._ranks.all_gather(list(map(len, replies))))
        return [
            Example(prompt.tokens, Trajectory(reply), 0.0, weight, prompt.media)
            for prompt, reply in zip(map(self._codec.prompt, mine), replies, strict=True)
        ]


def ptx_loss(logp: Tensor, batch: MicroBatch) -> tuple[Tensor, dict[str, float]]:
    loss = batch.weighted_sum(-logp)
    return loss, {"ptx_loss": float(loss.detach()), "computed_tokens": float(len(logp))}


@lru_cache(maxsize=1)
def _order(count: int, seed: int, epoch: int) -> Ints:
    return np.random.default_rng(derive_seed(seed, "ptx", epoch)).permutation(count)
