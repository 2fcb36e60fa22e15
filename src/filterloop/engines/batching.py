"""Which requests the transformers engine decodes together."""

from collections.abc import Iterable, Iterator

from filterloop.engines.protocol import Request

# A batch's pixels go through the vision tower at once. This is about twelve videos at the default budget.
_PIXELS_IN_A_BATCH = 64 << 20
_BATCHES_SORTED_TOGETHER = 4


def batches(requests: Iterable[Request], size: int) -> Iterator[list[Request]]:
    """Runs of requests that sample alike and want at most `size` completions together, or one larger request."""
    batch: list[Request] = []
    wanted = pixels = 0
    for request in requests:
        own_pixels = sum(shown.view.pixels for shown in request.media)
        is_full = wanted + len(request.seeds) > size or pixels + own_pixels > _PIXELS_IN_A_BATCH
        if batch and (is_full or request.sampling != batch[0].sampling):
            yield batch
            batch, wanted, pixels = [], 0, 0
        batch.append(request)
        wanted, pixels = wanted + len(request.seeds), pixels + own_pixels
    if batch:
        yield batch


def by_length(requests: Iterable[Request], size: int) -> Iterator[Request]:
    """Sorted by the length of their prompts, a few batches at a time."""
    for run in batches(requests, size * _BATCHES_SORTED_TOGETHER):
        yield from sorted(run, key=lambda request: len(request.prompt))
