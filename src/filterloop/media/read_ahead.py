"""Decoding media in the background, shortly before they are asked for."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from filterloop.media.video import Pixels
from filterloop.records.media import Medium, View

Wanted = tuple[Medium, View]

# About thirty videos at the default budget, at three bytes a pixel.
_PIXELS_HELD = 170 << 20
_THREADS = 2


class ReadAhead:
    """Only one thread may call it."""

    def __init__(self, decode: Callable[[Medium, View], Pixels], most_pixels: int = _PIXELS_HELD) -> None:
        self._decode = decode
        self._most_pixels = most_pixels
        self._threads = ThreadPoolExecutor(_THREADS, "read-ahead")
        self._lots: dict[Hashable, dict[Wanted, Future[Pixels] | None]] = {}
        """What has not been taken yet. None waits for room."""

    def expect(self, lots: Mapping[Hashable, Iterable[Wanted]]) -> None:
        """All that is coming, soonest first. A lot with a name from the last call goes on as it was."""
        for name in self._lots.keys() - lots.keys():
            for decoding in filter(None, self._lots[name].values()):
                decoding.cancel()
        self._lots = {name: self._lots[name] if name in self._lots else dict.fromkeys(lots[name]) for name in lots}
        self._start_what_fits()

    def take(self, medium: Medium, view: View) -> Pixels:
        """Whether it was expected or not."""
        decoding = next((lot.pop((medium, view)) for lot in self._lots.values() if (medium, view) in lot), None)
        is_under_way = decoding is not None and not decoding.cancel()
        self._start_what_fits()
        # What failed is tried again, so that an error is raised only by the caller's own attempt.
        if decoding and is_under_way and decoding.exception() is None:
            return decoding.result()
        return self._decode(medium, view)

    def _start_what_fits(self) -> None:
        held = sum(view.pixels for lot in self._lots.values() for (_, view), decoding in lot.items() if decoding)
        for lot in self._lots.values():
            for (medium, view), decoding in lot.items():
                if decoding or view.pixels > self._most_pixels:
                    continue
                if (held := held + view.pixels) > self._most_pixels:
                    return
                lot[medium, view] = self._threads.submit(self._decode, medium, view)
