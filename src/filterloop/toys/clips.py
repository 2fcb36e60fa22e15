"""Rendered clips in which a red and a blue square come and go, and the question when the red one is there."""

import io
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

VERSION = 1
"""Part of cache keys: raise it whenever the clips change."""

SECONDS = 8
RATE = 2
SIDE = 56
QUESTION = "When is the red square on screen?"
_SQUARE = 28
_GREY = 30
# With AVX-512, x264 otherwise encodes the same frames differently now and then.
_ENCODING = {"crf": "15", "threads": "1", "x264-params": "cpu-independent=1"}
COLOURS = {"red": (250, 110, 110), "blue": (110, 110, 250)}


@dataclass(frozen=True)
class Clip:
    spans: dict[str, list[int]]
    frames: NDArray[np.uint8]


def draw_clip(rng: random.Random, colours: Sequence[str] = tuple(COLOURS)) -> Clip:
    """Each square keeps to its own half of the picture, so that neither hides the other."""
    frames = np.full((SECONDS * RATE, SIDE, SIDE, 3), _GREY + rng.randint(-20, 20), dtype=np.uint8)
    spans = {}
    for name, top in zip(colours, rng.sample([0, _SQUARE], len(colours)), strict=True):
        length, left = rng.randint(1, 3), rng.choice([0, _SQUARE])
        start = rng.randint(0, SECONDS - length)
        spans[name] = [start, start + length]
        frames[start * RATE : (start + length) * RATE, top : top + _SQUARE, left : left + _SQUARE] = COLOURS[name]
    return Clip(spans, frames)


def clip_rows(count: int, seed: str, *, blank: bool = False) -> Iterator[dict[str, Any]]:
    """Yield chat rows with embedded mp4 files. Each depends only on the seed and its index."""
    for index in range(count):
        clip = draw_clip(random.Random(f"{seed}/{index}"))
        yield {
            "id": f"{seed}-{index}",
            "messages": [{"role": "user", "content": f"<video>{QUESTION}"}],
            "videos": [{"bytes": _as_mp4(np.full_like(clip.frames, _GREY) if blank else clip.frames)}],
            "answer": clip.spans["red"],
            "duration": SECONDS,
        }


def blank_clip_rows(count: int, seed: str) -> Iterator[dict[str, Any]]:
    """Yield the same answers over blank frames, as a control for what can be learnt without looking."""
    return clip_rows(count, seed, blank=True)


def _as_mp4(frames: NDArray[np.uint8]) -> bytes:
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", RATE, _ENCODING, width=SIDE, height=SIDE)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
    return file.getvalue()
