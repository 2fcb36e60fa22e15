"""When a video's frames are on screen, and which of them a crop keeps."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from filterloop.errors import Broken

_SCREEN_RATE = 30.0
_ROUNDING_SECONDS = 1e-3
# Tools that cut at key frames miss the times that they were asked for by about this much.
_CUTTING_SLACK_SECONDS = 2.0


@dataclass(frozen=True)
class Timeline:
    ticks: NDArray[np.int64]
    """Each frame's time stamp, in the order in which they are shown."""
    key_ticks: NDArray[np.int64]
    """Those at which decoding can start. Empty if the file's time stamps cannot be relied on."""
    tick_seconds: float
    delay_seconds: float
    """From the start of the file to the first frame. Cutting without encoding can leave seconds of sound alone."""
    last_frame_seconds: float
    stated_rate: float
    height: int
    width: int

    @property
    def seconds(self) -> NDArray[np.float64]:
        return np.asarray((self.ticks - self.ticks[0]) * self.tick_seconds + self.delay_seconds)

    def even_frames(self) -> tuple[int, float]:
        """The count and rate of evenly spaced frames that show the same. With a constant rate, the video's own."""
        if rate := self._constant_rate():
            return len(self.ticks), rate
        duration = float(self.seconds[-1] + self.last_frame_seconds)
        rate = max(_SCREEN_RATE, len(self.ticks) / duration)
        return max(1, round(duration * rate)), rate

    def on_screen(self, even_indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """The stored frame that each of those shows."""
        if self._constant_rate():
            return even_indices
        times = even_indices / self.even_frames()[1]
        return np.maximum(np.searchsorted(self.seconds, times + _ROUNDING_SECONDS, side="right") - 1, 0)

    def _constant_rate(self) -> float | None:
        count, seconds = len(self.ticks), self.seconds
        measured = (count - 1) / seconds[-1] if seconds[-1] else 1 / self.last_frame_seconds
        for rate in (self.stated_rate, measured):
            if rate and np.abs(seconds * rate - np.arange(count)).max() < 0.5 and self.last_frame_seconds * rate < 2.5:
                return float(rate)
        return None


def cropped(
    frames: int, rate: float, start: float | None, end: float | None, already_cut: Literal["auto", True, False]
) -> range:
    """The frames that a row's crop keeps."""
    length, start = frames / rate, start or 0.0
    looks_cut = start and end and abs(length - (end - start)) <= min(_CUTTING_SLACK_SECONDS, abs(length - end))
    if already_cut is True or (already_cut == "auto" and looks_cut):
        return range(frames)
    kept = range(math.floor(start * rate), frames if end is None else min(frames, math.floor(end * rate)))
    # From 0, a shorter file is the same video either way. Otherwise every time in it would be a guess.
    if start >= length or (start and end is not None and end > length + _CUTTING_SLACK_SECONDS):
        raise Broken(
            "the video ends before its crop does; if the file is already cut, see data.already_cut",
            f"it lasts {length:.1f} s, and the crop starts at {start:g} s",
        )
    return kept or range(kept.start, kept.start + 1)
