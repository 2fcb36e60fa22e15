"""Settings of how images and videos are shown to the model."""

from typing import Annotated, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from filterloop.config.section import UNKEYED, Section

_PIXELS_PER_TOKEN = 28 * 28


class MediaConfig(Section):
    fps: PositiveFloat | None = None
    """Frames taken from each second of a video. Unset: 2 for Qwen, and the processor's own for SmolVLM2."""
    min_frames: PositiveInt = 4
    """The fewest frames to take, if the video has that many."""
    max_frames: PositiveInt | None = None
    """The most frames to take. Unset: 768 for Qwen, and the processor's own for SmolVLM2."""
    video_pixels: PositiveInt = 3584 * _PIXELS_PER_TOKEN
    """Qwen: what a video's frames share. Two frames make one set of tokens, and count once."""
    min_frame_pixels: PositiveInt = 16 * _PIXELS_PER_TOKEN
    """Qwen: smaller frames are enlarged, even beyond `video_pixels`."""
    max_frame_pixels: PositiveInt = 768 * _PIXELS_PER_TOKEN
    """Qwen: larger frames are shrunk."""
    min_image_pixels: PositiveInt | None = None
    """Qwen: smaller images are enlarged. Unset: the processor's own."""
    max_image_pixels: PositiveInt | None = None
    """Larger images are shrunk; for SmolVLM2, to a square of whole tiles that is no larger. Unset: the processor's."""
    cache_gb: Annotated[NonNegativeFloat, UNKEYED] = 20.0
    """Decoded frames and a frozen tower's features are kept on disk up to this size. The longest unused go first."""

    @model_validator(mode="after")
    def _bounds_are_ordered(self) -> Self:
        for name in ("frame_pixels", "image_pixels"):
            low, high = getattr(self, f"min_{name}"), getattr(self, f"max_{name}")
            if low and high and low > high:
                raise ValueError(f"min_{name} ({low}) is above max_{name} ({high})")
        return self
