"""Which frames are taken, at what size a picture is shown, and the multimodal RoPE positions of its tokens.

Text advances time, row and column at once. A picture's tokens spread out from the text's position, and the text after
it goes on from the highest position so far. vLLM does the same; transformers did not in all its versions.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from filterloop.kernels.arrays import Ints
from filterloop.kernels.curriculum.steering import evenly_spaced


def frame_indices(frames: int, rate: float, *, fps: float, fewest: int, most: int, step: int) -> tuple[int, ...]:
    """Space frames evenly from first to last, in a multiple of `step`. Too short a video repeats its last frame."""
    wanted = min(max(frames / rate * fps, fewest), most, frames)
    count = max(step, math.floor(wanted / step) * step)
    indices = evenly_spaced(frames, count).tolist()
    return (*indices, *[frames - 1] * (count - len(indices)))


def fitted_size(height: int, width: int, *, step: int, fewest_pixels: float, most_pixels: float) -> tuple[int, int]:
    """Return sides that are multiples of `step`, with an area within the bounds and about the same proportions."""
    rows, columns = (max(1, round(side / step)) for side in (height, width))
    if rows * columns * step**2 > most_pixels:
        shrink = math.sqrt(height * width / most_pixels)
        rows, columns = (max(1, math.floor(side / shrink / step)) for side in (height, width))
    elif rows * columns * step**2 < fewest_pixels:
        grow = math.sqrt(fewest_pixels / (height * width))
        rows, columns = (math.ceil(side * grow / step) for side in (height, width))
    return rows * step, columns * step


def tiled_size(height: int, width: int, *, tile: int, tiles_along: int) -> tuple[int, int]:
    """Return a size in whole tiles: `tiles_along` on the longer side, and enough to cover the shorter side."""
    longer = max(height, width)
    return -(-height * tiles_along // longer) * tile, -(-width * tiles_along // longer) * tile


class Grid(NamedTuple):
    times: int
    rows: int
    columns: int
    time_step: float = 1.0


def grid_positions(is_picture: NDArray[np.bool_], grids: Sequence[Grid]) -> Ints:
    """Return position ids of shape [3, tokens]. The tokens that `is_picture` marks fill the grids in order."""
    positions = np.empty((3, len(is_picture)), dtype=np.int64)
    marked = np.flatnonzero(is_picture)
    done = marked_done = following = 0
    for grid in grids:
        start = int(marked[marked_done])
        positions[:, done:start] = following + np.arange(start - done)
        cells = np.indices(grid[:3]).reshape(3, -1)
        cells[0] = np.floor(cells[0] * grid.time_step)
        cells += following + start - done
        done, marked_done, following = start + cells.shape[1], marked_done + cells.shape[1], int(cells.max()) + 1
        positions[:, start:done] = cells
    positions[:, done:] = following + np.arange(len(is_picture) - done)
    return positions


def positions_at(prompt: Ints, places: Sequence[int]) -> Ints:
    """Return the position ids at these indices of a prompt and its completion. The prompt must end in text."""
    within = np.minimum(places, prompt.shape[1] - 1)
    return np.asarray(prompt[:, within] + (np.asarray(places) - within))
