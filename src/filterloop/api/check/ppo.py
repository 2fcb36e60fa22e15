"""`filterloop check` for what PPO adds: the critic, and PTX's examples."""

from collections.abc import Callable

from filterloop.config.align_defaults import trains_reward_model
from filterloop.config.schema import Config
from filterloop.config.training import PTX_FILES
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.intake import Splits
from filterloop.records.jobs import Replies
from filterloop.report.intake import describe_replies
from filterloop.runtime.reward_models import critic_for


def check_ppo(
    config: Config, start: Checkpoint, take_in: Callable[[Config, Replies], Splits]
) -> tuple[Checkpoint, Splits | None, list[str]]:
    """`start` with its critic, the examples, and what to say."""
    lines: list[str] = []
    if config.train.ppo.critic or not trains_reward_model(config):
        start = start.model_copy(update={"critic": critic_for(config, start, lines.append)})
    elif config.train.algorithm == "ppo":
        lines.append("The critic starts as the reward model.")
    if not config.train.mixes_in_ptx:
        return start, None, lines
    replies = Replies(kind="examples", setting=PTX_FILES, max_tokens=config.align.max_tokens if config.align else None)
    ptx = take_in(config.model_copy(update={"data": config.train.ppo.ptx.as_data(config.data)}), replies)
    counts, *more = describe_replies(ptx.report, "examples")
    return start, ptx, [*lines, f"PTX {counts.lower()}", *more]
