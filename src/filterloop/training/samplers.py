"""The engine from which training takes its rollouts."""

from collections.abc import Callable

from filterloop.data.prompts import PromptCodec
from filterloop.engines.protocol import Engine
from filterloop.engines.transformers_engine import TransformersEngine
from filterloop.records.jobs import LearningJob
from filterloop.training.policy import Policy
from filterloop.training.ranks import Ranks


def start_sampler(
    job: LearningJob, codec: PromptCodec, policy: Policy, ranks: Ranks
) -> tuple[Engine, Callable[[], None]]:
    """The engine, and what brings it up to date with the policy. All ranks must call both."""
    if job.runtime.engine == "transformers":
        return TransformersEngine(job, codec, policy.model), lambda: None
    if job.runtime.engine == "vllm-server":
        from filterloop.training.server_sampler import ServerSampler

        sampler = ServerSampler(job, codec, policy, ranks)
        return sampler.engine, sampler.send_weights
    from filterloop.engines.vllm_engine import VllmEngine

    engine = VllmEngine(job, codec)
    return engine, lambda: engine.load_weights(policy.merged_weights())
