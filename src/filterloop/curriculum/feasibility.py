"""Settings that are each valid, but cannot work together."""

import numpy as np

from filterloop import plugins
from filterloop.config.loading import for_round
from filterloop.config.schema import Config
from filterloop.config.task import ENVIRONMENT_REWARD, PYTHON_TOOL
from filterloop.curriculum.adaptive.similarity import NGRAMS
from filterloop.curriculum.outside import require_usable
from filterloop.curriculum.policies import policy_of
from filterloop.curriculum.rules import RULES, load_rule
from filterloop.errors import BadInput, did_you_mean
from filterloop.kernels.curriculum.posteriors import compared_rollouts
from filterloop.kernels.rl.advantages import ESTIMATORS
from filterloop.kernels.rl.policy_losses import POLICY_LOSSES
from filterloop.rewards.builtin import builtin_reward, is_shaping

_ENGINES = ("auto", "vllm", "transformers", "openai")


def require_feasible(config: Config) -> None:
    _check_reward(config)
    _check_episodes(config)
    _check_selection(config)
    _check_notify(config)
    for number in (None, *config.per_round):
        try:
            _check_round(for_round(config, number))
        except BadInput as error:
            raise error if number is None else BadInput(f"In round {number}, {error}") from None


def require_scorable(config: Config) -> None:
    """Check the settings of a run that neither trains nor filters. A game's settings have no reward."""
    if config.reward or config.evaluate:
        _check_reward(config)
    _check_episodes(config)
    _check_selection(config)
    _check_notify(config)
    _check_inference(config)


def _check_notify(config: Config) -> None:
    if config.notify:
        if not plugins.is_reference(config.notify):
            raise BadInput("notify: name a function of yours, as file.py:function.")
        plugins.load(config.notify)


def _check_reward(config: Config) -> None:
    if config.only_evaluates:
        raise BadInput("This config is for `filterloop evaluate`. A loop also needs data.train and a reward.")
    for part in config.reward:
        builtin_reward(part)
    task = [part for part in config.reward if not is_shaping(part)]
    if not task:
        raise BadInput("reward: every part is shaping, so nothing says whether a sample is solved. Add a task reward.")
    if all(part.score_only for part in config.reward):
        raise BadInput("reward: every part is score_only, so there is nothing to train on. Unset that for one.")
    if unused := [part.name for part in config.reward if part.score_only and is_shaping(part)]:
        raise BadInput(f"reward: {unused[0]} is both shaping and score_only, so it would count for nothing.")
    for part in task:
        if part.weight <= 0:
            raise BadInput(f"reward: {part.name} needs a weight above 0, or `shaping: true`.")


def _check_episodes(config: Config) -> None:
    if unknown := [tool for tool in config.tools if tool != PYTHON_TOOL and not plugins.is_reference(tool)]:
        raise BadInput(f"tools: there is no tool {unknown[0]!r}. Use {PYTHON_TOOL}, or your own as file.py:function.")
    if config.environment is not None and not plugins.is_reference(config.environment):
        raise BadInput("environment: name a class of yours, as file.py:Class.")
    for reference in (*config.tools, config.environment or ""):
        plugins.require_defined(reference)
    if config.max_turns and not config.has_episodes:
        raise BadInput("max_turns needs `tools` or an `environment`. Without them a rollout has one turn.")
    if not config.environment and any(part.name == ENVIRONMENT_REWARD for part in config.reward):
        raise BadInput(f"reward: `{ENVIRONMENT_REWARD}` needs the setting environment, as file.py:Class.")


def _check_selection(config: Config) -> None:
    for name in config.select.sets or ():
        if name not in config.data.validation:
            raise BadInput(
                f"select.sets: data.validation has no set {name!r}. {did_you_mean(name, config.data.validation)}"
            )
    if not config.data.validation and (config.select.refuse_worse or config.select.patience):
        raise BadInput("select.refuse_worse and select.patience need data.validation. Give it, or unset them.")
    if config.baseline.score_pool and not config.baseline.enabled:
        raise BadInput("baseline.score_pool needs baseline.enabled.")


def _check_round(config: Config) -> None:
    if config.train.outside.command:
        if config.train.algorithm == "ppo":
            raise BadInput("train.algorithm is for filterloop's own trainer. Unset it, or train.outside.command.")
        require_usable(config)
    if config.train.checkpoint == "best" and not config.data.validation:
        raise BadInput("train.checkpoint: `best` needs data.validation to compare checkpoints on.")
    if config.train.eval_steps and not config.data.validation:
        raise BadInput("train.eval_steps needs data.validation. Give it, or unset train.eval_steps.")
    if config.train.top_k == 1:
        raise BadInput("train.top_k: at 1 all rollouts of a group are the same, and teach nothing.")
    if config.train.engine == "vllm-server" and not config.train.server.url:
        raise BadInput("train.engine: `vllm-server` needs train.server.url.")
    if config.infer.engine == "openai":
        raise BadInput(
            "infer.engine: the loop cannot use `openai`, since the server does not have each round's checkpoint. "
            "It is for `filterloop score`. Use `auto`; to train with a server, set train.engine to vllm-server."
        )
    _check_loss(config)
    _check_inference(config)
    _check_filter(config)


def _check_loss(config: Config) -> None:
    loss, completion_tokens = config.train.loss, config.training_completion_tokens
    for setting, name, known in (("kind", loss.kind, POLICY_LOSSES), ("advantage", loss.advantage, ESTIMATORS)):
        if plugins.is_reference(name):
            plugins.require_defined(name)
        elif name not in known:
            hint = did_you_mean(name, known)
            raise BadInput(f"train.loss.{setting}: there is no {name!r}. {hint} Name your own as file.py:function.")
    if loss.kind == "gspo" and config.train.algorithm == "ppo":
        raise BadInput("train.loss.kind: gspo would average away PPO's advantages for each token. Use it with GRPO.")
    if loss.overlong_tokens > completion_tokens:
        raise BadInput(f"train.loss.overlong_tokens is more than a completion's limit of {completion_tokens} tokens.")
    if loss.overlong_tokens and loss.advantage == "maxrl":
        raise BadInput("train.loss.overlong_tokens makes rewards negative, which maxrl cannot take. Unset one of them.")


def _check_inference(config: Config) -> None:
    engine, server, vllm = config.infer.engine, config.infer.server, config.infer.vllm
    if engine not in _ENGINES and not plugins.is_reference(engine):
        raise BadInput(f"infer.engine: there is no {engine!r}. {did_you_mean(engine, _ENGINES)}")
    if engine == "openai" and not (server.url and server.model):
        raise BadInput("infer.engine: `openai` needs infer.server.url and infer.server.model.")
    if vllm.get("data_parallel_size", 1) != 1:
        raise BadInput("infer.vllm.data_parallel_size: shards divide the samples. Raise infer.shards instead.")
    for name in ("tensor_parallel_size", "pipeline_parallel_size"):
        if type(size := vllm.get(name, 1)) is not int or size < 1:
            raise BadInput(f"infer.vllm.{name}: should be a whole number above 0, not {size!r}.")
    if config.compute.tensor_parallel not in (1, config.tensor_parallel):
        raise BadInput("compute.tensor_parallel and infer.vllm.tensor_parallel_size differ. Set only one of them.")


def _is_right_or_wrong(config: Config) -> bool:
    """Whether every rollout's task score is 0 or 1."""
    task = [part for part in config.reward if not is_shaping(part)]
    sources = {None, *(source for part in task for source in part.sources)}
    one_each = all(sum(part.grades(source) for part in task) <= 1 for source in sources)
    return one_each and all(reward and reward.right_or_wrong for reward in map(builtin_reward, task))


def _check_posterior(config: Config) -> None:
    embedding, size = config.filter.similar.embedding, compared_rollouts(config.train.group_size)
    if embedding and embedding != NGRAMS and not plugins.is_reference(embedding):
        raise BadInput(f"filter.similar.embedding: there is no {embedding!r}. Use {NGRAMS}, or file.py:function.")
    if _is_right_or_wrong(config) and config.filter.min_chance >= (highest := 1 - 2 * 0.5**size):
        raise BadInput(
            f"filter.min_chance: {size} right-or-wrong rollouts differ with a chance of {highest:.3g} at the most. "
            "Lower it, or raise train.group_size."
        )


def _check_filter(config: Config) -> None:
    settings = config.filter
    policy = load_rule(settings.policy)
    if settings.policy != "none" and settings.min_samples > (settings.max_samples or settings.min_samples):
        raise BadInput("filter: max_samples is below min_samples, so the loop could only stop.")
    if settings.policy == "band" and settings.low >= settings.high:
        raise BadInput(f"filter: band keeps {settings.low:g} < score < {settings.high:g}, and no score is.")
    if (
        policy.reads_scores
        and config.score.plan == "adaptive"
        and settings.policy in RULES
        and settings.policy != "adaptive"
    ):
        raise BadInput(
            f"score.plan: `adaptive` gives estimates that are never exactly 0 or 1, so {settings.policy} would drop no "
            "sample for that. Use it with the policy `adaptive` or one of your own, or unset it."
        )
    if policy_of(config).has_posterior:
        _check_posterior(config)
        return
    if not _is_right_or_wrong(config):
        return
    count = config.score.rollouts
    possible = np.round(np.arange(count + 1) / count, 12)
    if (policy.too_hard(possible, settings) | policy.too_easy(possible, settings)).all():
        answers = "one greedy answer" if config.score.temperature == 0 else f"score.rollouts = {count}"
        raise BadInput(
            f"filter: {settings.policy} cannot keep anything. The reward is right or wrong, so with {answers} a score "
            f"is one of {', '.join(f'{score:.2g}' for score in possible)}, and the policy drops them all. "
            "Raise score.rollouts, with score.temperature above 0, or choose another filter."
        )
