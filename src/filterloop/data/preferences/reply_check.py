"""Checks that a model can be trained on a preference pair or an SFT example."""

from collections import Counter

from filterloop import heartbeat
from filterloop.data.prompts.codec import PromptCodec
from filterloop.data.prompts.replies import scored_tokens
from filterloop.errors import Unusable
from filterloop.records.jobs import Replies
from filterloop.records.preferences import Example, Pair
from filterloop.records.samples import Message, Sample


class ReplyCheck:
    """Refuses long replies. A truncated one would teach a model not to stop, and could equal the pair's other reply."""

    def __init__(self, replies: Replies, codec: PromptCodec) -> None:
        self._replies = replies
        self._codec = codec
        limits = [(replies.max_tokens, "align.max_tokens"), (codec.context_tokens, "the model's context")]
        self._limit = min(((tokens, name) for tokens, name in limits if tokens), default=None)
        self.longest = 0
        """The most tokens that a prompt and its reply have had."""
        self.most_media: Counter[str] = Counter()

    def __call__(self, sample: Sample) -> None:
        heartbeat.beat()
        texts = self._texts(sample)
        prompt, replies = self._codec.prompt(sample), [scored_tokens(self._codec, sample, text) for text in texts]
        if not (prompt.tokens and all(replies)):
            raise ValueError("its prompt or a reply has no tokens")
        if replies[0] in replies[1:]:
            raise ValueError("its replies have the same tokens")
        length = len(prompt.tokens) + max(map(len, replies))
        if self._limit and length > self._limit[0]:
            tokens, name = self._limit
            raise Unusable(f"its prompt and reply are longer than {tokens} tokens ({name})", f"{length} tokens")
        self.longest = max(self.longest, length)

    def _texts(self, sample: Sample) -> list[str | Message]:
        if separator := self._replies.separator:
            return ["".join(step + separator for step in sample.columns["completions"])]
        pair = Pair.of(sample) if self._replies.kind == "pairs" else None
        return [pair.chosen, pair.rejected] if pair else [Example.of(sample).response]
