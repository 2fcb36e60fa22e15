"""The rotary positions of Qwen's vision-language models, which have three axes: time, row and column.

Text moves along all three at once. A picture's tokens spread out from where the text has got to, and the text after
it goes on from the highest position so far. vLLM does the same; transformers did not in all its versions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from filterloop.kernels.arrays import Ints


class Grid(NamedTuple):
    times: int
    rows: int
    columns: int
    time_step: float = 1.0


def grid_positions(is_picture: NDArray[np.bool_], grids: Sequence[Grid]) -> Ints:
    """[3, tokens]. The tokens that are marked fill the grids in order."""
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
    """The positions at these places of a prompt, and of the text that continues it. The prompt ends in text."""
    within = np.minimum(places, prompt.shape[1] - 1)
    return np.asarray(prompt[:, within] + (np.asarray(places) - within))
