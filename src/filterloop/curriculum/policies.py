"""From `filter.policy` and `score.plan` to the policy that the stages ask."""

from filterloop.config.loading import every_round
from filterloop.config.schema import Config
from filterloop.curriculum.adaptive.policy import AdaptivePolicy, PosteriorPolicy
from filterloop.curriculum.policy import FilterPolicy
from filterloop.curriculum.rules import load_rule

_MORE_THAN_A_RULE: dict[str, type[FilterPolicy]] = {"adaptive": AdaptivePolicy}


def policy_of(config: Config) -> FilterPolicy:
    name = config.filter.policy
    scores_in_waves = config.score.plan == "adaptive" and load_rule(name).reads_scores
    return _MORE_THAN_A_RULE.get(name, PosteriorPolicy if scores_in_waves else FilterPolicy)(config)


def needs_similarity(config: Config) -> bool:
    return any(policy_of(settings).has_posterior for settings in every_round(config))
