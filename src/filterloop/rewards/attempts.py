"""What a reward is given: one completion, or the whole episode that ends in it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from filterloop.records.samples import Message, Sample, message_text, text_with_calls

_NO_REASONING = re.compile(r"\A\s*<think>\s*</think>\s*")


@dataclass(frozen=True)
class Transcript:
    """What an episode leaves behind, beside the policy's last reply."""

    messages: list[Message]
    """All that followed the prompt: the policy's turns, the tools' results and the environment's answers."""
    observation: str = ""
    """What the environment added to the prompt when it was reset."""
    reward: float | None = None
    """The environment's own reward."""
    environment: bytes | None = None
    """A snapshot of the environment as the episode left it."""
    listed_results: Mapping[int, bytes] = field(default_factory=dict)
    """The results that were lists, pickled, by their place in `messages`. TRL gives those to rewards as they are."""
    is_forfeit: bool = False
    """Whether a game ran out of tokens before it was over."""

    def columns(self) -> dict[str, Any]:
        """Return the fields of a `Rollout` that follow from the messages."""
        replies = [message for message in self.messages if message.get("role") == "assistant"]
        return {
            "messages": json.dumps(self.messages, ensure_ascii=False, default=str),
            "observation": self.observation or None,
            "turns": len(replies),
            "tool_calls": sum(len(reply.get("tool_calls") or ()) for reply in replies),
        }


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that tell how far training is. Importing that one takes seconds.

    Outside training it has these defaults, so that the scores of all checkpoints can be compared.
    """

    global_step: int = 0
    max_steps: int = 1
    epoch: float = 0.0


@dataclass(frozen=True)
class Attempt:
    """A completion to be graded. In an episode it is the policy's last reply, without its tool calls."""

    text: str
    token_ids: list[int]
    opening: str = ""
    """The start of the assistant's turn that the prompt holds: a prefill, or a `<think>` from the chat template."""
    is_cut_off: bool = False
    """Whether a limit on tokens or turns ended it."""
    retagged: str | None = None
    """The text with its reasoning in `<think>` tags, if the model marks reasoning in another way."""
    transcript: Transcript | None = None
    trainer_state: TrainerState = TrainerState()

    @classmethod
    def stored(cls, row: Mapping[str, Any]) -> Self:
        """Read a stored rollout, which may lack any column but `text`."""
        is_cut_off = row.get("finish_reason", "stop") != "stop"
        transcript = (
            Transcript(json.loads(row["messages"]), row.get("observation") or "") if row.get("messages") else None
        )
        return cls(row["text"], [], row.get("opening") or "", is_cut_off, row.get("retagged"), transcript)

    @classmethod
    def of_conversation(cls, messages: list[Message], token_ids: list[int], is_cut_off: bool) -> Self:
        """Read an episode that another program has run. One that ends at a tool call was not done."""
        reply = next((message for message in reversed(messages) if message.get("role") == "assistant"), {})
        text, reasoning = message_text(reply), reply.get("reasoning_content") or reply.get("thinking")
        retagged = f"<think>{reasoning}</think>{text}" if reasoning else None
        return cls(text, token_ids, "", is_cut_off or bool(reply.get("tool_calls")), retagged, Transcript(messages))

    @property
    def tagged_text(self) -> str:
        return self.text if self.retagged is None else self.retagged

    @property
    def turn(self) -> str:
        """The assistant's whole turn, without the empty block by which a template switches reasoning off."""
        return _NO_REASONING.sub("", self.opening) + self.tagged_text

    @property
    def messages(self) -> list[Message]:
        return self.transcript.messages if self.transcript else [{"role": "assistant", "content": self.text}]

    @property
    def as_one_reply(self) -> str:
        """The turn, or a whole episode as text, for a reward model. Few of their templates know tools."""
        observation = self.transcript and self.transcript.observation
        messages = [*([{"role": "user", "content": observation}] if observation else []), *self.messages]
        if len(messages) == 1 and not messages[0].get("tool_calls"):
            return self.turn
        return "\n\n".join(f"{message['role']}: {text_with_calls(message)}" for message in messages)


GradingGroup = tuple[Sample, Sequence[Attempt]]
"""One group to be graded."""
