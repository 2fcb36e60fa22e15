"""The engine from which training takes its rollouts, kept up to date with the policy."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import torch

from filterloop.data.prompts.codec import PromptCodec
from filterloop.engines.protocol import Engine, Request
from filterloop.engines.transformers.engine import TransformersEngine
from filterloop.engines.vllm.agreement import Agreement, Disagreement, probe_prompt
from filterloop.engines.vllm.server import ServedWeights, VllmServerEngine
from filterloop.engines.vllm.weights import UnreadWeights
from filterloop.errors import BadInput
from filterloop.models.loading import autocast, release_cached_memory
from filterloop.models.logprobs import completion_logprobs, untempered
from filterloop.records.jobs import LearningJob
from filterloop.records.rollouts import Sampling
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.policy import Policy

_PROBE_ROLLOUTS = 4
_PROBE_TOKENS = 16


class SyncedEngine(Protocol):
    """All ranks must build the engine, and enter `sampling`, together."""

    @property
    def engine(self) -> Engine: ...

    def sampling(self, updates: int) -> AbstractContextManager[None]:
        """Within this block the engine has the policy's weights. `updates` counts how often those have changed."""
        ...


def start_engine(job: LearningJob, codec: PromptCodec, policy: Policy, ranks: Ranks) -> SyncedEngine:
    if job.runtime.engine == "transformers":
        return _SharedWeights(job, codec, policy)
    probe = _Probe(job, codec, policy, ranks)
    if job.runtime.engine == "vllm-server":
        return _VllmServer(job, codec, policy, ranks, probe)
    return _ColocatedVllm(job, codec, policy, probe)


class _SharedWeights:
    def __init__(self, job: LearningJob, codec: PromptCodec, policy: Policy) -> None:
        self._policy = policy
        with policy.gathered_parameters():
            self.engine = TransformersEngine(job, codec, policy.model)

    def sampling(self, updates: int) -> AbstractContextManager[None]:
        return self._policy.gathered_parameters()


class _Probe:
    """A probe follows every copy of the weights, because `engine_gap` is blind when all groups are skipped."""

    def __init__(self, job: LearningJob, codec: PromptCodec, policy: Policy, ranks: Ranks) -> None:
        self.agreement = Agreement.of(job)
        self._runtime = job.runtime
        self._policy = policy
        self._ranks = ranks
        prompt = probe_prompt(job, codec)
        sampling = Sampling(temperature=1, top_p=1, top_k=0, max_tokens=min(_PROBE_TOKENS, len(prompt)))
        self._request = Request(0, prompt, list(range(_PROBE_ROLLOUTS)), sampling)

    def require_agreement(self, engine: Engine) -> None:
        completions = dict(engine.generate([self._request]))[0]
        groups = [(self._request.prompt, [completion.token_ids for completion in completions])]
        model = untempered(self._policy.strategy.forward)
        # vLLM is awake, and leaves no room for a copy of the model.
        with torch.no_grad(), autocast(self._runtime, keeps_casts=False):
            ours = completion_logprobs(model, groups, self._ranks.device, shared=False)
        theirs = torch.tensor([logp for completion in completions for logp in completion.logprobs or ()])
        for gap in self._ranks.all_gather([float((ours.float().cpu() - theirs).abs().mean())]):
            self.agreement.require(gap, "on a probe with the trainer's weights")


class _ColocatedVllm:
    """vLLM on the trainer's own device. It holds memory only while it samples."""

    def __init__(self, job: LearningJob, codec: PromptCodec, policy: Policy, probe: _Probe) -> None:
        from filterloop.engines.vllm.engine import VllmEngine

        release_cached_memory(job.runtime)
        self.engine = VllmEngine(job, codec)
        self.engine.sleep()
        self._policy = policy
        self._probe = probe
        # Without media, vLLM builds no vision tower.
        self._text_only = not any(job.media.most.values())
        self._takes_all_weights = False

    @contextmanager
    def sampling(self, updates: int) -> Iterator[None]:
        weights = self._policy.checkpoint_weights(text_only=self._text_only)
        if self._takes_all_weights:
            self.engine.wake(weights)
        else:
            with UnreadWeights() as unread:
                self.engine.wake(unread.watch(weights))
            if names := unread.names:
                raise self._probe.agreement.failure(f"it ignores {len(names)} of the weights, such as {min(names)}")
            self._takes_all_weights = True
        self._probe.require_agreement(self.engine)
        yield
        self.engine.sleep()


class _VllmServer:
    """Every rank asks the server for its own rollouts, and the main one sends the weights."""

    def __init__(self, job: LearningJob, codec: PromptCodec, policy: Policy, ranks: Ranks, probe: _Probe) -> None:
        self.engine = VllmServerEngine(job, codec)
        self._start = job.tokenizer
        self._policy = policy
        self._ranks = ranks
        self._probe = probe
        self._served = ServedWeights(job, self.engine.client) if ranks.is_main else None
        self._sent_after: int | None = None

    @contextmanager
    def sampling(self, updates: int) -> Iterator[None]:
        if self._sent_after != updates:
            self._send_weights()
            self._sent_after = updates
        yield

    def _send_weights(self) -> None:
        label, is_new_server = None, False
        if self._served:
            if is_new_server := self.engine.weights_label is None or not self._served.are_still_ours():
                self.engine.require_fit_server()
            label = self._served.send(self._policy.checkpoint_weights())
        else:
            deque(self._policy.checkpoint_weights(), maxlen=0)
        self.engine.weights_label, is_new_server = self._ranks.broadcast((label, is_new_server))
        try:
            self._probe.require_agreement(self.engine)
        except Disagreement as failure:
            if not is_new_server:
                raise
            # vLLM loads what fits and only warns of the rest, and does not say what it serves.
            advice = f"train.server: if {self.engine.client.url} serves another model, start it with {self._start}."
            raise BadInput(f"{advice} Otherwise {failure}") from None
