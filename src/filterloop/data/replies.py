"""The tokens of a reply that is given as text. They follow those of `codec.prompt(sample)`."""

from filterloop.data.prompts import PromptCodec
from filterloop.records.samples import Sample


def scored_tokens(codec: PromptCodec, sample: Sample, reply: str) -> list[int]:
    """For a reward model: the whole turn as the chat template closes it. Raises ValueError, with the reason."""
    if codec.uses_template:
        # The template decides what stands between its marker and the reply.
        prompt, whole = codec.render(sample), codec.render(sample, reply.lstrip())
        reply = whole[len(prompt) :] if whole.startswith(prompt) else reply
    tokens: list[int] = codec.tokenizer.encode(reply, add_special_tokens=False)
    if codec.vision and codec.vision.media_tokens.intersection(tokens):
        raise ValueError("a reply holds one of the model's own tokens for an image or a video")
    if codec.end_tokens.intersection(tokens):
        return tokens
    # An encoder's tokenizer has a separator in place of an end.
    ends = (codec.tokenizer.eos_token_id, codec.tokenizer.sep_token_id)
    return tokens + [end for end in ends if end is not None][:1]


def taught_tokens(codec: PromptCodec, sample: Sample, reply: str) -> list[int]:
    """For a policy to imitate: up to the token at which it would stop. Raises ValueError, with the reason."""
    tokens = scored_tokens(codec, sample, reply)
    ends = [place for place, token in enumerate(tokens) if token in codec.end_tokens]
    return tokens[: ends[-1] + 1] if ends else tokens
