"""Settings that only PPO reads."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from filterloop.config.section import UNKEYED, Section

NEW_CRITIC = "policy"
_Rate = Annotated[float, Field(ge=0, le=1)]


class PpoConfig(Section):
    critic: Annotated[Annotated[str, Field(min_length=1)] | None, UNKEYED] = None
    """The score model that the critic starts from, as a folder or a Hugging Face name; or `policy`, for a new head on
    the policy. Unset: the reward model, if there is one that can serve, and else `policy`."""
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
