"""The adaptive plan: rollouts in waves, each for the samples whose decision is then most in doubt."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from filterloop.config.schema import Config
from filterloop.curriculum.adaptive.history import fit_posteriors, history_inputs, scoring_evidence, training_evidence
from filterloop.curriculum.adaptive.similarity import Similarity
from filterloop.curriculum.policy import Digest, Inputs, ScoringPlan, Wave
from filterloop.kernels.arrays import Ints
from filterloop.kernels.curriculum.evidence import Evidence
from filterloop.kernels.curriculum.posteriors import Posteriors
from filterloop.kernels.curriculum.steering import highest
from filterloop.kernels.curriculum.uncertainty import chance_of_being_trainable, worth_of_asking
from filterloop.records.ledger import History
from filterloop.records.rollouts import derive_seed, plan_training_groups
from filterloop.records.samples import stream_samples

_WAVES = 6
_ROLLOUTS_AT_A_TIME = 4
_LEAST_DOUBT = 0.1
_SHARE_OF_TRAINING = 0.05
_SURE_ENOUGH_FOR_A_PLACE = 0.9

Ask = Callable[[Ints, int, int], Evidence]
"""A function that generates and grades, given the samples' rows, the rollouts for each, and the wave's number."""


class WaveScoring(ScoringPlan):
    def later_rollouts(self, pool_size: int) -> int:
        return budget(self.config, pool_size)

    def later_waves(
        self,
        samples: Path,
        history: History,
        pool_size: int,
        round_number: int | None,
        wave: Wave,
        keep: Callable[[pa.Table], None],
    ) -> None:
        """Each wave follows from those before it, so a second attempt asks for the same chunks, and finds them."""
        assert history.similarity
        config, similarity = self.config, Similarity.read(history.similarity)
        made = np.zeros(len(similarity.ids), np.int32)

        def ask(rows: Ints, rollouts: int, number: int) -> Evidence:
            chosen = stream_samples(samples, similarity.ids.take(rows))
            requests = plan_training_groups(chosen, rollouts, config, (config.seed, round_number, "wave", number))
            made_before, tallied, start = made[rows].repeat(rollouts), [], 0
            for table in wave(requests):
                indices = table["index"].to_numpy() + made_before[start : start + len(table)]
                keep(table.set_column(table.column_names.index("index"), "index", pa.array(indices)))
                tallied.append(table.select(["sample_id", "score"]))
                start += len(table)
            made[rows] += rollouts
            return scoring_evidence(pa.concat_tables(tallied), history.step, similarity)

        trained = training_evidence(history, similarity)
        posteriors = fit_posteriors(history, similarity, trained)
        ungradable = np.setdiff1d(trained.rows, trained.rows[trained.graded > 0])
        rng = np.random.default_rng(derive_seed(config.seed, round_number, "waves"))
        score_in_waves(posteriors, config, self.later_rollouts(pool_size), ask, rng, ungradable.tolist())

    def inputs(self, digest: Digest, samples: Path, ids: Path, history: History, pool_size: int) -> Inputs:
        if not (most := self.later_rollouts(pool_size)):
            return super().inputs(digest, samples, ids, history, pool_size)
        sampling = {"group_size", "temperature", "top_p", "top_k", "max_completion_tokens"}
        decision = {"min_chance", "max_samples", "keep_source_shares"}
        settings = self.config.train.model_dump(include=sampling) | self.config.filter.model_dump(include=decision)
        pool = {"samples": digest(samples), "beliefs": history_inputs(digest, history)}
        return {"pool": pool, "score": {"budget": most} | settings}


def budget(config: Config, pool_size: int) -> int:
    if config.score.budget is not None:
        return config.score.budget
    # A steered loop gets its evidence from training rollouts, so it makes none just to score.
    if config.is_steered and config.score.plan == "auto" and not config.baseline.score_pool:
        return 0
    return int(_SHARE_OF_TRAINING * config.train.groups_in_round(pool_size) * config.train.group_size)


def score_in_waves(
    posteriors: Posteriors,
    config: Config,
    rollouts: int,
    ask: Ask,
    rng: np.random.Generator,
    ungradable: Sequence[int] = (),
) -> None:
    """Make at most `rollouts`, and update the posteriors.

    Nothing is known of a sample that cannot be graded, so it would be first in every wave.
    """
    turns_left = rollouts // _ROLLOUTS_AT_A_TIME
    can_be_graded = np.ones(len(posteriors.uses), bool)
    can_be_graded[list(ungradable)] = False
    for wave in range(_WAVES):
        trainable = chance_of_being_trainable(posteriors, config.train.group_size, config.filter.min_chance)
        places = config.filter.max_samples
        if places and not config.filter.keep_source_shares and (trainable >= _SURE_ENOUGH_FOR_A_PLACE).sum() >= places:
            return
        in_doubt = np.flatnonzero(can_be_graded & (np.minimum(trainable, 1 - trainable) >= _LEAST_DOUBT))
        if not (count := min(len(in_doubt), math.ceil(turns_left / (_WAVES - wave)))):
            return
        worth = worth_of_asking(trainable[in_doubt], np.add(*posteriors.of_differing(in_doubt)), _ROLLOUTS_AT_A_TIME)
        # A little noise breaks ties between samples with the same posterior.
        evidence = ask(
            in_doubt[highest(worth * rng.uniform(0.9, 1, len(worth)), count, rng)], _ROLLOUTS_AT_A_TIME, wave
        )
        can_be_graded[evidence.rows[evidence.graded == 0]] = False
        turns_left -= count
        posteriors.observe(evidence)
        posteriors.fit()
