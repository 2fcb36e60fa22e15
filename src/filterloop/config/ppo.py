"""Settings that only PPO reads."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from filterloop.config.section import UNKEYED, Section
from filterloop.config.task import DataConfig, Sources, as_files

NEW_CRITIC = "policy"
PTX_FILES = "train.ppo.ptx.data"
_Rate = Annotated[float, Field(ge=0, le=1)]


class PtxConfig(Section):
    data: Annotated[Annotated[Sources, BeforeValidator(as_files)] | None, UNKEYED] = None
    """Prompts with replies to imitate, in files that are named as for `data.train`. Unset: no PTX."""
    weight: PositiveFloat = 16.0
    """With PTX, the actor follows (its own loss + this times the cross-entropy) / 2."""
    examples_per_update: PositiveInt | None = None
    """Unset: as many as an update has prompts."""
    limit: Annotated[PositiveInt | None, UNKEYED] = 25_000
    """Use at most this many examples, counted from the top."""
    media_root: Annotated[str | None, UNKEYED] = None
    """The folder at which the examples' media paths start. Unset: that of each file."""

    def as_data(self, loop: DataConfig) -> DataConfig:
        """How media are fetched and judged is as in the loop's own data."""
        shared = loop.model_dump(include={"already_cut", "max_broken_share", "url_hosts"})
        return DataConfig(train=self.data or [], limit=self.limit, media_root=self.media_root, **shared)


class PpoConfig(Section):
    critic: Annotated[Annotated[str, Field(min_length=1)] | None, UNKEYED] = None
    """The score model that the critic starts from, as a folder or `OWNER/NAME[@REVISION]`; or `policy`, for a new head
    on the policy. Unset: the reward model, if there is one that can serve, and else `policy`."""
    critic_learning_rate: PositiveFloat | None = None
    """The critic's learning rate, which is constant. Unset: `train.learning_rate`."""
    kl_weight: NonNegativeFloat = 0.02
    """Each token's reward is lowered by this times its log-ratio to the reference. At 0 no reference is loaded."""
    reward_clip: PositiveFloat = 50.0
    """Each token's reward is kept within plus and minus this."""
    gamma: _Rate = 1.0
    """The discount for each token."""
    gae_lambda: _Rate = 0.95
    """At 0 an advantage rests on the critic's next value, and at 1 on all the rewards that follow."""
    value_clip: PositiveFloat = 5.0
    """The critic gains nothing by moving a value further than this within a step."""
    average: Literal["seq-mean-token-mean", "token-mean", "seq-mean-token-sum"] = "seq-mean-token-mean"
    """How token losses become an update's loss, for the actor and the critic."""
    ptx: PtxConfig = PtxConfig()
