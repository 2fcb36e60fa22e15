"""Decodes a video with PyAV, with the timing and orientation that a player would show."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, Literal

import av
import numpy as np
from av.video.reformatter import Interpolation
from numpy.typing import NDArray

from filterloop import heartbeat
from filterloop.errors import Broken

_SCREEN_RATE = 30.0
_ROUNDING_SECONDS = 1e-3
# Tools that cut at key frames miss the times that they were asked for by about this much.
_CUTTING_SLACK_SECONDS = 2.0

Pixels = NDArray[np.uint8]

# A playlist that is named like a video would otherwise make FFmpeg open whatever addresses it lists.
_ONLY_THIS_FILE = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif",
    "protocol_whitelist": "none",
}
_BICUBIC = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.BITEXACT | Interpolation.FULL_CHR_H_INT
_CUT_SHORT = "the video is cut short or damaged"
_MISSING_SECONDS_ALLOWED = 0.5
_LONGEST_HOURS = 12
_MOST_FRAME_PIXELS = 8192 * 8192
_USUAL_RATE = 25
_USUAL_DELAY_SECONDS = 0.1


@dataclass(frozen=True)
class Timeline:
    ticks: NDArray[np.int64]
    """Each frame's time stamp, in the order in which they are shown."""
    key_ticks: NDArray[np.int64]
    """The time stamps of the key frames. It is empty if the file's time stamps are unreliable."""
    tick_seconds: float
    delay_seconds: float
    """The time before the first frame. Cutting without re-encoding can leave seconds of sound alone."""
    last_frame_seconds: float
    stated_rate: float
    height: int
    width: int

    @property
    def seconds(self) -> NDArray[np.float64]:
        return np.asarray((self.ticks - self.ticks[0]) * self.tick_seconds + self.delay_seconds)

    def even_frames(self) -> tuple[int, float]:
        """Return the frame count and rate after resampling to a constant rate. A constant-rate video keeps its own."""
        if rate := self._constant_rate():
            return len(self.ticks), rate
        duration = float(self.seconds[-1] + self.last_frame_seconds)
        rate = max(_SCREEN_RATE, len(self.ticks) / duration)
        return max(1, round(duration * rate)), rate

    def on_screen(self, even_indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """Map indices of resampled frames to indices of stored frames."""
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


def scan(file: IO[bytes]) -> Timeline:
    """Read every packet's time, and decode only the first frame."""
    with _opened(file) as (container, stream):
        stated = (container.duration or 0) / av.time_base
        if stream.codec_context:
            _require_within_limits(stream, stated)
        ticks, key_ticks, last, first_frame = [], [], (0, 0), None
        reached, has_stamps, ends_damaged = 0.0, container.format.name != "avi", False
        for packet in container.demux():
            is_ours = packet.stream_index == stream.index
            if is_ours and first_frame is None:
                first_frame = next(iter(packet.decode()), None)
            tick = packet.dts if packet.pts is None else packet.pts
            if tick is None or not packet.size:
                continue
            reached, ends_damaged = max(reached, (tick + (packet.duration or 0)) * packet.time_base), packet.is_corrupt
            if is_ours and packet.is_keyframe:
                key_ticks.append(tick)
            if is_ours and not packet.is_discard:
                ticks.append(tick)
                last, has_stamps = max(last, (tick, packet.duration or 0)), has_stamps and packet.pts is not None
        if first_frame is None or not ticks:
            raise Broken(_CUT_SHORT, "no frame can be decoded")
        times, tick_seconds = np.unique(ticks), float(stream.time_base)
        gaps = np.diff(times) * tick_seconds
        _require_within_limits(first_frame, float(gaps.sum()))  # a file need not state its length or size
        if ends_damaged or stated - reached > max(_MISSING_SECONDS_ALLOWED, 2 * gaps.max(initial=0)):
            raise Broken(_CUT_SHORT, f"it ends after {float(reached):.1f} of {stated:.1f} s")
        rate = float(stream.average_rate or 0)
        usual_gap = float(np.median(gaps)) if len(gaps) else 1 / (rate or _USUAL_RATE)
        size = first_frame.height, max(1, round(first_frame.width * (stream.sample_aspect_ratio or 1)))
        delay = 0 if container.start_time is None else times[0] * tick_seconds - container.start_time / av.time_base
        return Timeline(
            times,
            np.unique(np.array(key_ticks if has_stamps else [], dtype=np.int64)),
            tick_seconds,
            float(delay) if has_stamps and delay > max(_USUAL_DELAY_SECONDS, 2 * usual_gap) else 0.0,
            last[1] * tick_seconds or usual_gap,
            rate,
            *(size[::-1] if _Orientation(first_frame).swaps_sides else size),
        )


def decode(file: IO[bytes], timeline: Timeline, wanted: Sequence[int], height: int, width: int) -> Pixels:
    """Decode the stored frames at these ascending indices, as [frames, height, width, 3]."""
    pixels = np.empty((len(wanted), height, width, 3), dtype=np.uint8)
    for find in (_by_seeking, _from_the_start) if len(timeline.key_ticks) else (_from_the_start,):
        with _opened(file) as (container, stream):
            stream.thread_type = "AUTO"
            found = 0
            for frame in find(container, stream, timeline, wanted):
                pixels[found] = _Orientation(frame).upright(frame, height, width)
                found += 1
                heartbeat.beat()
        if found == len(wanted):
            return pixels
    raise Broken(_CUT_SHORT, f"it cannot be decoded at {timeline.seconds[wanted[found]]:.1f} s")


def cropped(
    frames: int, rate: float, start: float | None, end: float | None, already_cut: Literal["auto", True, False]
) -> range:
    """The frames that a row's crop keeps."""
    length, start = frames / rate, start or 0.0
    looks_cut = start and end and abs(length - (end - start)) <= min(_CUTTING_SLACK_SECONDS, abs(length - end))
    if already_cut is True or (already_cut == "auto" and looks_cut):
        return range(frames)
    kept = range(math.floor(start * rate), frames if end is None else min(frames, math.floor(end * rate)))
    # If the crop starts at 0, a shorter file needs no guess. Otherwise every time in it would be one.
    if start >= length or (start and end is not None and end > length + _CUTTING_SLACK_SECONDS):
        raise Broken(
            "the video ends before its crop does; if the file is already cut, see data.already_cut",
            f"it lasts {length:.1f} s, and the crop starts at {start:g} s",
        )
    return kept or range(kept.start, kept.start + 1)


def _require_within_limits(picture: Any, seconds: float) -> None:
    if seconds > _LONGEST_HOURS * 3600:
        raise Broken(f"the video is longer than {_LONGEST_HOURS} hours", f"{seconds / 3600:.1f} hours")
    if picture.width * picture.height > _MOST_FRAME_PIXELS:
        size = f"{picture.width} x {picture.height}"
        raise Broken(f"the video's frames have more than {_MOST_FRAME_PIXELS:,} pixels", size)


def _by_seeking(container: Any, stream: Any, timeline: Timeline, wanted: Sequence[int]) -> Iterator[Any]:
    """Jump over what lies between a frame and the next one's key frame. End early if a jump goes wrong."""
    frames: Iterator[Any] = iter(())
    frame = None
    for tick in timeline.ticks[list(wanted)].tolist():
        key = int(timeline.key_ticks[max(0, np.searchsorted(timeline.key_ticks, tick, side="right") - 1)])
        if frame is None or key > frame.pts:
            container.seek(key, stream=stream)
            frames, frame = container.decode(stream), None
        if frame is None or frame.pts != tick:
            frame = next((later for later in frames if later.pts is not None and later.pts >= tick), None)
        if frame is None or frame.pts != tick:
            return
        yield frame


def _from_the_start(container: Any, stream: Any, timeline: Timeline, wanted: Sequence[int]) -> Iterator[Any]:
    done = 0
    for number, frame in enumerate(container.decode(stream)):
        if len(timeline.key_ticks) and frame.pts is not None:
            number = int(np.searchsorted(timeline.ticks, frame.pts))
        while wanted[done] <= number:
            yield frame
            done += 1
            if done == len(wanted):
                return


class _Orientation:
    """The rotation and mirroring that a player applies, as phones ask for."""

    def __init__(self, frame: Any) -> None:
        matrix = frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        self.swaps_sides = abs(b) > abs(a)
        across, down = (c, b) if self.swaps_sides else (a, d)
        self._flips = tuple(axis for axis, sign in enumerate((down, across)) if sign < 0)

    def upright(self, frame: Any, height: int, width: int) -> Pixels:
        sides = (height, width) if self.swaps_sides else (width, height)
        pixels: Pixels = frame.reformat(
            *sides, "rgb24", interpolation=_BICUBIC, src_color_range=frame.color_range, threads=1
        ).to_ndarray()
        return np.flip(pixels.swapaxes(0, 1) if self.swaps_sides else pixels, self._flips)


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[tuple[Any, Any]]:
    file.seek(0)
    is_mp4 = file.read(8)[4:] == b"ftyp"
    file.seek(0)
    container = None
    try:
        container = av.open(file, "r", container_options=dict(_ONLY_THIS_FILE), metadata_errors="ignore")
        with container:
            if (stream := container.streams.best("video")) is None:
                raise Broken("the file holds no video stream")
            yield container, stream
    except (av.FFmpegError, EOFError) as error:
        reason = _CUT_SHORT if is_mp4 or container else "the file is not a video (MP4, MOV, MKV, WebM, AVI, MPEG, GIF)"
        raise Broken(reason, getattr(error, "strerror", None)) from None
