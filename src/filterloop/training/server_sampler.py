"""Keeping a vLLM server up to date with the policy."""

from collections import deque

import torch

from filterloop.data.prompts import PromptCodec
from filterloop.engines.models import autocast
from filterloop.engines.protocol import Request
from filterloop.engines.served_weights import ServedWeights
from filterloop.engines.vllm_server import VllmServerEngine
from filterloop.errors import BadInput
from filterloop.records.jobs import LearningJob
from filterloop.records.rollouts import Sampling
from filterloop.training.logprobs import completion_logprobs
from filterloop.training.policy import Policy
from filterloop.training.ranks import Ranks

_PROBE = "Count from one to twenty in words, and then tell a short story about each of these numbers."
_PROBE_ROLLOUTS = 4
_PROBE_TOKENS = 16
_MOST_GAP = {"float32": 0.02, "bfloat16": 0.25}


class ServerSampler:
    """Every rank asks for its own rollouts, and the first sends the weights."""

    def __init__(self, job: LearningJob, codec: PromptCodec, policy: Policy, ranks: Ranks) -> None:
        self.engine = VllmServerEngine(job, codec)
        self._job = job
        self._codec = codec
        self._policy = policy
        self._ranks = ranks
        self._served = ServedWeights(job, self.engine.client) if ranks.is_first else None

    def send_weights(self) -> None:
        """All ranks must call it."""
        label, is_new_server = None, False
        if self._served:
            if self.engine.weights_label is None or not self._served.are_still_ours():
                is_new_server = True
                self.engine.require_fit_server()
            label = self._served.send(self._policy.merged_weights())
        else:
            deque(self._policy.merged_weights(), maxlen=0)
        self.engine.weights_label, is_new_server = self._ranks.together([(label, is_new_server)])[0]
        if is_new_server:
            self._require_same_model()

    def _require_same_model(self) -> None:
        """vLLM loads what fits and only warns of the rest, and does not say what it serves. Its numbers tell."""
        length = self._job.longest_sequence
        prompt = self._codec.tokenizer.encode(_PROBE)[: length // 2]
        max_tokens = min(_PROBE_TOKENS, length - len(prompt))
        sampling = Sampling(temperature=self._job.config.train.temperature, top_p=1, top_k=0, max_tokens=max_tokens)
        request = Request(0, prompt, list(range(_PROBE_ROLLOUTS)), sampling)
        mine = dict(self.engine.generate([request]))[0] if self._ranks.is_first else []
        completions = self._ranks.together([mine])[0]
        groups = [(prompt, [completion.token_ids for completion in completions])]
        with torch.no_grad(), autocast(self._job.runtime):
            ours = completion_logprobs(self._policy.strategy.forward, groups, self._ranks.device, shared=False)
        theirs = torch.tensor([logp for completion in completions for logp in completion.logprobs or ()])
        gap = (ours.float().cpu() - theirs).abs().mean().item()
        print(f"The server's log-probabilities differ from the trainer's by {gap:.2g} on average.")
        if not gap <= _MOST_GAP[self._job.runtime.dtype]:
            raise BadInput(
                f"train.server: with the trainer's weights, {self.engine.client.url} gives log-probabilities that are "
                f"{gap:.2g} off on average, so it serves another model. Start it with {self._job.checkpoint.model}."
            )
