"""Which frames of a video are taken, and at what size a picture is shown."""

import math

from filterloop.kernels.selection import evenly_spaced


def frame_indices(frames: int, rate: float, *, fps: float, fewest: int, most: int, step: int) -> tuple[int, ...]:
    """Evenly spaced from the first frame to the last, in a multiple of `step`. Too short a video repeats its last."""
    wanted = min(max(frames / rate * fps, fewest), most, frames)
    count = max(step, math.floor(wanted / step) * step)
    indices = evenly_spaced(frames, count).tolist()
    return (*indices, *[frames - 1] * (count - len(indices)))


def fitted_size(height: int, width: int, *, step: int, fewest_pixels: float, most_pixels: float) -> tuple[int, int]:
    """Sides that are multiples of `step`, with an area within the bounds and about the same proportions."""
    rows, columns = (max(1, round(side / step)) for side in (height, width))
    if rows * columns * step**2 > most_pixels:
        shrink = math.sqrt(height * width / most_pixels)
        rows, columns = (max(1, math.floor(side / shrink / step)) for side in (height, width))
    elif rows * columns * step**2 < fewest_pixels:
        grow = math.sqrt(fewest_pixels / (height * width))
        rows, columns = (math.ceil(side * grow / step) for side in (height, width))
    return rows * step, columns * step


def tiled_size(height: int, width: int, *, tile: int, tiles_along: int) -> tuple[int, int]:
    """Whole tiles: `tiles_along` on the longer side, and enough to cover the shorter one at that scale."""
    longer = max(height, width)
    return -(-height * tiles_along // longer) * tile, -(-width * tiles_along // longer) * tile
