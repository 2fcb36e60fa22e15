"""Videos and images are read as a player shows them."""

import io
import json

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from common import vectors
from filterloop.config.loading import load_config
from filterloop.config.task import MediaConfig
from filterloop.errors import Broken
from filterloop.media import video
from filterloop.media.budget import Budget
from filterloop.media.cache import MediaCache
from filterloop.media.library import read_frames, read_image
from filterloop.media.prober import Probe, prepare_to_probe
from filterloop.records.media import MediaInfo
from media_files import blotches, numbered_frames, numbers_on, write_video

NO_CACHE = MediaCache(None)
WHITE, RED = [255, 255, 255], [255, 0, 0]


def watch(file, start=None, end=None, already_cut="auto", **settings):
    """What intake finds, and the frames that a model is shown."""
    budget = Budget(MediaConfig(min_frame_pixels=1, **settings), side_step=2)
    facts = prepare_to_probe(budget, NO_CACHE)(Probe("video", file, "digest", start, end, already_cut))
    if isinstance(facts, Broken):
        raise facts
    return facts, read_frames(NO_CACHE, lambda: file.open("rb"), facts, budget.video(facts))


@pytest.mark.parametrize("settings", [MediaConfig(), load_config("time-r1").media], ids=["default", "recipe"])
def test_frame_counts_and_sizes_match_time_r1(settings):
    for case in vectors("time_r1_video"):
        view = Budget(settings).video(
            MediaInfo("", case["height"], case["width"], case["source_frames"], case["source_fps"])
        )
        assert {"frames": len(view.indices), "height": view.height, "width": view.width} == case["expected"], case


@given(st.integers(1, 10**6), st.floats(0.1, 240), st.integers(1, 5000), st.integers(1, 5000))
def test_any_video_gets_pairs_of_frames_from_first_to_last_in_whole_patches(frames, rate, height, width):
    view = Budget(MediaConfig()).video(MediaInfo("", height, width, frames, rate))
    assert (len(view.indices) % 2, view.height % 28, view.width % 28) == (0, 0, 0)
    assert min(view.height, view.width) > 0
    assert (view.indices[0], view.indices[-1]) == (0, frames - 1)
    assert list(view.indices) == sorted(view.indices)
    assert len(view.indices) <= 768


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"g": "7", "bf": "3"}),
        ("open-gop.mp4", "libx264", {"g": "9", "bf": "3", "x264-params": "open-gop=1:scenecut=0"}),
        ("a.mkv", "libx264", {"g": "7", "bf": "3"}),
        ("a.ts", "libx264", {"g": "7", "bf": "3"}),
        ("a.avi", "libx264", {"g": "7", "bf": "3"}),
        ("a.webm", "libvpx-vp9", {"g": "7"}),
        ("a.mov", "mpeg4", None),
    ],
)
def test_the_right_frames_come_out_of_each_container(tmp_path, name, codec, options):
    facts, frames = watch(write_video(tmp_path / name, numbered_frames(91), 30, codec=codec, options=options))
    assert (facts.frames, facts.rate) == (91, pytest.approx(30, rel=1e-3))
    assert numbers_on(frames) == [0, 18, 36, 54, 72, 90]


def test_only_the_frames_near_those_wanted_are_read(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (600, 48, 64, 3), dtype=np.uint8)
    file = write_video(tmp_path / "a.mp4", noise, 30, options={"g": "5", "crf": "0", "preset": "ultrafast"})
    reads = []

    class Counted(io.BytesIO):
        def read(self, size):
            reads.append(len(part := super().read(size)))
            return part

    with file.open("rb") as opened:
        timeline = video.scan(opened)
    video.decode(Counted(file.read_bytes()), timeline, [0, 300, 599], 48, 64)
    assert sum(reads) < file.stat().st_size / 4


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_frame_rate_is_sampled_by_time(tmp_path, name):
    """Frame 0 stays for three seconds, and thirty more follow within one."""
    times = [0, *range(3000, 3990, 33)]
    facts, frames = watch(write_video(tmp_path / name, numbered_frames(31), 30, milliseconds=times))
    assert facts.frames / facts.rate == pytest.approx(4, abs=0.05)
    assert numbers_on(frames) == [0, 0, 0, 0, 0, 0, pytest.approx(13, abs=1), pytest.approx(30, abs=1)]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_a_phone_clip_is_turned_upright(tmp_path, quarter_turns, mirrored):
    stored = blotches(0, 4, 32, 64)

    def turn(stream):
        stream.set_display_rotation(90 * quarter_turns, hflip=mirrored)

    facts, frames = watch(write_video(tmp_path / "a.mp4", stored, prepare=turn))
    upright = np.rot90(stored, quarter_turns, (1, 2))[:, :, :: -1 if mirrored else 1]
    assert (facts.height, facts.width) == frames.shape[1:3] == upright.shape[1:3]
    assert np.abs(frames.astype(int) - upright).mean() < 6


def test_time_counts_from_the_start_of_the_file_when_sound_comes_first(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        pictures, sound = container.add_stream("ffv1", 10, height=48, width=64), container.add_stream("pcm_s16le", 8000)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 2 * 4 * 8000), np.int16))
        silence.sample_rate, silence.pts = 8000, 0
        container.mux(sound.encode(silence))
        for number, pixels in enumerate(numbered_frames(20)):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = 20 + number
            container.mux(pictures.encode(frame))
        container.mux(pictures.encode())
    facts, frames = watch(tmp_path / "a.mkv")
    assert (facts.frames / facts.rate, numbers_on(frames)) == (4, [0, 0, 0, 0, 2, 8, 14, 19])


def test_pixels_that_are_not_square_are_stretched(tmp_path):
    file = write_video(tmp_path / "a.mp4", blotches(0, 4, 32, 32), options={"sar": "2/1"})
    assert watch(file)[1].shape[1:3] == (32, 64)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_clip_of_one_frame_is_shown_twice(tmp_path, name):
    facts, frames = watch(write_video(tmp_path / name, numbered_frames(6)[5:]))
    assert (facts.frames, numbers_on(frames)) == (1, [5, 5])


@pytest.mark.parametrize(
    ("crop", "already_cut", "first_and_last"),
    [
        ((2.05, 6.0), "auto", [20, 59]),
        ((None, 3), "auto", [0, 29]),
        ((7, None), "auto", [70, 99]),
        ((0, 30), "auto", [0, 99]),
        ((5, 10.4), "auto", [50, 99]),
        ((0.5, 9.9), "auto", [5, 98]),
        ((39, 49.2), "auto", [0, 99]),
        ((1.5, 11.5), "auto", [0, 99]),
        ((1.5, 11.5), False, [15, 99]),
        ((2, 6), True, [0, 99]),
        ((2.01, 2.02), "auto", [20, 20]),
    ],
)
def test_a_crop_keeps_its_frames_unless_the_clip_is_already_cut(tmp_path, crop, already_cut, first_and_last):
    numbers = numbers_on(watch(write_video(tmp_path / "a.mp4", numbered_frames(100)), *crop, already_cut)[1])
    assert [numbers[0], numbers[-1]] == first_and_last


@pytest.mark.parametrize(("crop", "already_cut"), [((39, 49), False), ((4, 60), "auto"), ((12, None), "auto")])
def test_a_crop_that_does_not_fit_its_file_is_broken(tmp_path, crop, already_cut):
    with pytest.raises(Broken, match="ends before its crop does"):
        watch(write_video(tmp_path / "a.mp4", numbered_frames(100)), *crop, already_cut)


@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
@pytest.mark.parametrize(("name", "muxer"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_a_truncated_video_is_broken(tmp_path, name, muxer, share):
    file = write_video(tmp_path / name, blotches(0, 200), **muxer)
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(Broken, match="cut short"):
        watch(file)


@pytest.mark.parametrize(
    "text", ["#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\nb.ts\n", "ffconcat version 1.0\nfile b.ts\n"]
)
def test_a_playlist_is_not_followed(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "b.ts", numbered_frames(9))
    (tmp_path / "a.mp4").write_text(text)
    with pytest.raises(Broken, match="not a video"):
        watch(tmp_path / "a.mp4")


def reread(image, kind="png", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return np.array(read_image(io.BytesIO(file.getvalue())))


@pytest.mark.parametrize(
    ("image", "kind", "shown"),
    [
        (Image.new("L", (2, 2), 100), "png", [100] * 3),
        (Image.new("1", (2, 2), 1), "png", WHITE),
        (Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)), "png", [100] * 3),
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "png", WHITE),
        (Image.new("RGBA", (2, 2), (255, 0, 0, 128)), "png", [255, 127, 127]),
        (Image.new("LA", (2, 2), (0, 0)), "png", WHITE),
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "gif", WHITE),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "tiff", RED),
    ],
    ids=["grey", "one-bit", "sixteen-bit", "clear", "half-clear", "clear-grey", "clear-palette", "cmyk"],
)
def test_an_image_of_any_mode_has_the_colour_that_a_viewer_shows(image, kind, shown):
    assert reread(image, kind).tolist() == [[shown] * 2] * 2


@pytest.mark.parametrize(("orientation", "quarter_turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_a_photo_is_turned_upright(orientation, quarter_turns):
    stored, exif = blotches(0, 1, 32, 64)[0], Image.Exif()
    exif[0x0112] = orientation
    shown = reread(Image.fromarray(stored), "jpeg", exif=exif, quality=95)
    assert np.abs(shown.astype(int) - np.rot90(stored, quarter_turns)).mean() < 6


def test_what_is_no_whole_image_is_broken():
    file = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(file, "png")
    for content, reason in (
        (file.getvalue()[:-900], "cut short"),
        (json.dumps({"error": 404}).encode(), "not an image"),
    ):
        with pytest.raises(Broken, match=reason):
            read_image(io.BytesIO(content))


def test_the_cache_keeps_to_its_size_and_drops_what_was_unused_for_longest(tmp_path):
    cache, made = MediaCache(tmp_path, limit_bytes=500_000), []

    def get(key):
        return cache.arrays(key, lambda: made.append(key) or {"pixels": np.full(100_000, key, np.uint8)})["pixels"][0]

    for key in range(1, 20):
        assert (get(0), get(key)) == (0, key)
        assert sum(file.stat().st_size for file in (tmp_path / "frames").iterdir()) <= 500_000
    assert made == list(range(20))
    for file in (tmp_path / "frames").iterdir():
        file.write_bytes(file.read_bytes().replace(b"\0" * 999, b"\1" * 999))
    assert get(0) == 0, "a damaged entry is made again"
