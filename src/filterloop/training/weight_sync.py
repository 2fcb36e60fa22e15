"""The engine from which training takes its rollouts, kept up to date with the policy."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Protocol

import torch

from filterloop.data.prompts.codec import PromptCodec
from filterloop.engines.protocol import Completion, Engine, Request
from filterloop.engines.transformers.engine import TransformersEngine
from filterloop.engines.vllm.adapters import PlainAdapter
from filterloop.engines.vllm.agreement import Agreement, Disagreement, probe_prompt
from filterloop.engines.vllm.served_weights import ADAPTER, ServedWeights, takes_adapters
from filterloop.engines.vllm.server import VllmServerEngine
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

    leaves_room: bool
    """Whether the trainer may run passes between two of the engine's calls, and the engine go on after `sampling`."""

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
        # On a GPU, decoding takes the memory that gradients have during an update.
        self.leaves_room = job.runtime.device == "cpu" and not policy.strategy.is_sharded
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

    def sample(self, engine: Engine) -> list[Completion]:
        return dict(engine.generate([self._request]))[0]

    def require_agreement(self, completions: list[Completion]) -> None:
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

    leaves_room = False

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
        self._probe.require_agreement(self._probe.sample(self.engine))
        yield
        self.engine.sleep()


class _VllmServer:
    """Every rank asks the server for its own rollouts, and the main one sends the weights."""

    def __init__(self, job: LearningJob, codec: PromptCodec, policy: Policy, ranks: Ranks, probe: _Probe) -> None:
        self.engine = VllmServerEngine(job, codec)
        self._overlaps = job.config.train.overlap
        self.leaves_room = not self._overlaps  # Another thread would have the engine by then.
        self._start = job.tokenizer
        self._policy = policy
        self._ranks = ranks
        self._probe = probe
        self._served = ServedWeights(job, self.engine.client) if ranks.is_main else None
        self._sent_after: int | None = None
        self._adapter = PlainAdapter.of(policy.model) if job.config.train.lora else None
        self._model_bytes = policy.model.num_parameters() * getattr(torch, job.runtime.dtype).itemsize

    @contextmanager
    def sampling(self, updates: int) -> Iterator[None]:
        if self._sent_after == updates:
            yield
            return
        is_new_server, self._sent_after = self._send_weights(), updates
        check = partial(self._require_agreement, self._probe.sample(self.engine), is_new_server=is_new_server)
        if is_new_server or not self._overlaps:
            check()
            yield
        else:
            self._ranks.barrier()  # No rank's probe may queue behind another's rollouts.
            yield
            check()  # The server is at work meanwhile.

    def _send_weights(self) -> bool:
        """Return whether the server is new to us."""
        is_new_server, self.engine.adapter = self._ranks.broadcast(self._meet_the_server())
        served, label = self._served, None
        if is_new_server or not self.engine.adapter:
            weights = self._policy.checkpoint_weights(merges=not self.engine.adapter)
            label = served.send(weights) if served else None
            deque(weights, maxlen=0)  # The other ranks take part in gathering them.
        if self._adapter and self.engine.adapter:
            matrices = self._adapter.weights(self._policy.gatherer())
            label = served.send_adapter(matrices) if served else None
        self.engine.weights_label = self._ranks.broadcast(label)
        return is_new_server

    def _require_agreement(self, completions: list[Completion], *, is_new_server: bool) -> None:
        try:
            self._probe.require_agreement(completions)
        except Disagreement as failure:
            if self.engine.adapter and not is_new_server:
                raise Disagreement(f"{failure} Or start the server without --enable-lora.") from None
            if not is_new_server:
                raise
            # vLLM loads what fits and only warns of the rest, and does not say what it serves.
            advice = f"train.server: if {self.engine.client.url} serves another model, start it with {self._start}."
            raise BadInput(f"{advice} Otherwise {failure}") from None

    def _meet_the_server(self) -> tuple[bool, str | None]:
        """On the main rank, return whether the server lacks our last weights, and the adapter that it is to apply."""
        if not self._served or (self.engine.weights_label and self._served.are_still_ours()):
            return False, self.engine.adapter
        info = self.engine.require_fit_server()
        folder = self._served.choose_folder(info, self._model_bytes)
        sends_adapter = self._adapter is not None and takes_adapters(info, self._adapter.rank)
        print(f"Each step sends the server {'its adapter' if sends_adapter else 'all weights'}, through {folder}.")
        return True, ADAPTER if sends_adapter else None
