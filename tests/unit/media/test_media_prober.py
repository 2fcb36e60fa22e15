"""Rows with media: what is kept, what is set aside and why."""

import base64
import http.server
import threading
from functools import partial

import numpy as np
import pytest

from common import USER_CODE
from filterloop.errors import BadInput, StageFailed
from filterloop.media import prober
from media_files import Intake, blotches, numbered_frames, numbers_on, png, verl_row, write_parquet, write_video

SPAN = {"answer": [1, 2]}
GEO3K = "reward=[{name: geo3k, sources: hiyouga/geometry3k}, {name: gsm8k, sources: openai/gsm8k}]"
PICTURE = png(blotches(0)[0])


@pytest.fixture
def take_in(tmp_path, vision_model):
    return partial(Intake, tmp_path, vision_model("qwen2_5_vl"))


def reasons(taken):
    return [(row.row, row.reason) for row in taken.report.set_aside]


def test_unreadable_videos_are_broken_with_their_cause_and_too_many_stop_the_run(take_in, tmp_path):
    whole = write_video(tmp_path / "good.mp4", blotches(0, 40)).read_bytes()
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "truncated.mp4").write_bytes(whole[: len(whole) // 2])
    rows = [{"video": f"{name}.mp4", "prompt": "When?"} | SPAN for name in ("good", "empty", "truncated", "missing")]
    taken = take_in(rows, "data.max_broken_share=0.75")
    assert [sample.media[0].location for sample in taken.samples] == ["good.mp4"]
    assert reasons(taken) == [
        (2, "the video file is empty"),
        (3, "the video is cut short or damaged"),
        (4, "the video file is missing or may not be read; see data.media_root"),
    ]
    assert {row.status for row in taken.report.set_aside} == {"broken"}
    assert taken.report.set_aside[2].detail == str(tmp_path / "missing.mp4")
    with pytest.raises(BadInput, match=r"(?s)3 of 4 rows .* data\.max_broken_share \(0\.7\).*empty\.mp4.*is empty"):
        take_in(rows, "data.max_broken_share=0.7")


@pytest.mark.parametrize(("fault", "reason"), [("crashes", "crashes its decoder"), ("hangs", "takes more than 5 s")])
def test_a_decoder_that_crashes_or_hangs_costs_one_row(take_in, tmp_path, monkeypatch, fault, reason):
    monkeypatch.syspath_prepend(USER_CODE)
    monkeypatch.setattr(prober, "prepare_to_probe", __import__("decoders").prepare_to_probe)
    monkeypatch.setattr(prober, "_SECONDS_FOR_A_FILE", 5)
    for name in ("a", fault, "b"):
        (tmp_path / f"{name}.png").write_bytes(PICTURE)
    rows = [{"image": f"{name}.png", "prompt": "?"} | SPAN for name in ("a", fault, "b")]
    taken = take_in(rows, "data.max_broken_share=1")
    [row] = taken.report.set_aside
    assert (len(taken.samples), row.row, row.status) == (2, 2, "broken")
    assert reason in row.reason


def test_time_r1_rows_are_cropped_from_a_media_root(take_in, tmp_path):
    (videos := tmp_path / "checkout/dataset/videos").mkdir(parents=True)
    write_video(videos / "whole.mp4", numbered_frames(200))
    write_video(videos / "cut_00:00:05.mp4", numbered_frames(150)[50:])
    common = {"duration": 10.0, "timestamp": [1, 4], "sentence": "It rains.", "video_start": 5, "video_end": 15}
    rows = [common | {"video": f"./dataset/videos/{file.name}", "qid": file.name} for file in sorted(videos.iterdir())]
    taken = take_in(rows, f"data.media_root={tmp_path}/checkout", "prompt.template=When: {prompt} Be brief.")
    cut, whole = (numbers_on(taken.codec.vision._pixels(prompt.media[0])) for prompt in taken.prompts)
    assert cut == whole
    assert (len(whole), whole[0], whole[-1]) == (20, 50, 149)
    assert (
        "user:\n<|vision_start|><|video_pad|><|vision_end|>When: It rains. Be brief.\n" in taken.report.example_prompt
    )


def test_a_file_that_changes_after_intake_is_never_shown(take_in, tmp_path):
    (tmp_path / "a.png").write_bytes(PICTURE)
    taken = take_in([{"image": "a.png", "prompt": "?"} | SPAN])
    (tmp_path / "a.png").write_bytes(png(blotches(1)[0]))
    with pytest.raises(StageFailed, match=r"a\.png could be read at intake, but now it is gone or has been changed"):
        taken.codec.vision.tensors(taken.prompts[0].media)


def test_short_text_with_a_huge_image_is_measured_after_expansion(take_in, tmp_path):
    huge = png(np.zeros((2800, 2800, 3), np.uint8))
    rows = [verl_row("<image>x?", "1", [image]) for image in (PICTURE, huge, png(blotches(1)[0]))]
    file, settings = write_parquet(tmp_path / "train.parquet", rows), (GEO3K, "prompt.max_tokens=1024")
    taken = take_in(file, *settings)
    assert (len(taken.samples), reasons(taken)) == (
        2,
        [(2, "the prompt is longer than 1024 tokens (prompt.max_tokens)")],
    )
    assert taken.report.set_aside[0].detail.endswith(f", {35 * 35 + 2} of them for media")
    assert len(take_in(file, *settings, "media.max_image_pixels=400000").samples) == 3
    with pytest.raises(BadInput, match=r"train\.parquet, row 2: the prompt is longer than 1024 tokens"):
        take_in(file, *settings, "prompt.truncation=error")


@pytest.mark.parametrize("no_images", [[], None], ids=["empty", "absent"])
def test_parquet_files_with_and_without_images_are_read_together(take_in, tmp_path, no_images):
    write_parquet(tmp_path / "geo.parquet", [verl_row("Find <image> x.", "48", [PICTURE])])
    write_parquet(tmp_path / "gsm.parquet", [verl_row("6 * 7?", "42", no_images, "openai/gsm8k")])
    taken = take_in(f"[{tmp_path}/geo.parquet, {tmp_path}/gsm.parquet]", GEO3K)
    assert [(sample.source, sample.answer, len(sample.media)) for sample in taken.samples] == [
        ("hiyouga/geometry3k", "48", 1),
        ("openai/gsm8k", "42", 0),
    ]
    assert "Find <|vision_start|><|image_pad|><|vision_end|> x." in taken.report.example_prompt
    assert np.array_equal(taken.codec.vision._pixels(taken.prompts[0].media[0]), blotches(0))
    assert taken.samples[0].columns["extra_info"]["answer"] == "48"


def test_rows_whose_markers_or_source_do_not_fit_are_set_aside(take_in, tmp_path):
    rows = [
        verl_row("<image>", "1", [PICTURE]),
        verl_row("<image> and <image>", "1", [PICTURE]),
        verl_row("<image>", "1", [PICTURE] * 2),
        verl_row("<image>", "1", []),
        verl_row("<image>", "2", [PICTURE], "lighteval/MATH"),
    ]
    assert reasons(take_in(write_parquet(tmp_path / "train.parquet", rows), GEO3K)) == [
        (2, "its <image> markers (2) and its images (1) differ in number"),
        (3, "its <image> markers (1) and its images (2) differ in number"),
        (4, "its <image> markers (1) and its images (0) differ in number"),
        (5, "no reward lists its source ('lighteval/MATH') under `sources`"),
    ]


def test_every_way_of_naming_an_image_gives_the_same_prompt(take_in, tmp_path):
    (tmp_path / "a.png").write_bytes(PICTURE)
    data_url = f"data:image/png;base64,{base64.b64encode(PICTURE).decode()}"

    def chat(part):
        return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]}

    rows = [
        {"Image ": "a.png", "question": "What?"},
        {"images": [f"file://{tmp_path}/a.png"], "prompt": "<image>What?"},
        {"image": {"bytes": None, "path": "a.png"}, "prompt": "What?"},
        {"image": data_url, "prompt": "What?"},
        chat({"type": "image"}) | {"images": ["a.png"]},
        chat({"type": "image", "image": "a.png"}),
        chat({"type": "image_url", "image_url": {"url": data_url}}),
    ]
    taken = take_in([row | SPAN for row in rows])
    assert len(taken.samples) == len(rows)
    assert len({(tuple(p.tokens), taken.codec.vision._pixels(p.media[0]).tobytes()) for p in taken.prompts}) == 1
    assert "base64" not in repr(taken.samples)


@pytest.mark.parametrize(
    ("side", "kept"),
    [("left", lambda t: t[-21:]), ("right", lambda t: t[:21]), ("middle", lambda t: t[:10] + t[-11:])],
)
def test_truncation_keeps_what_verl_keeps_and_never_part_of_an_image(take_in, tmp_path, side, kept):
    (tmp_path / "a.png").write_bytes(png(blotches(0, 1, 56, 56)[0]))
    texts = ["0123456789" * 3, "short", "<image>" + "x" * 30, "x" * 30 + "<image>"]
    rows = [{"prompt": text, "images": ["a.png"] * text.count("<")} | SPAN for text in texts]
    uncut = take_in(rows)
    whole = {sample.id: prompt.tokens for sample, prompt in zip(uncut.samples, uncut.prompts, strict=True)}
    taken = take_in(rows, f"prompt={{max_tokens: 21, truncation: {side}}}")
    cut_into = {"left": [3], "right": [4], "middle": []}[side]
    assert reasons(taken) == [(row, "prompt.truncation would cut into its image") for row in cut_into]
    assert taken.report.warnings == [f"{3 - len(cut_into)} prompts are cut to 21 tokens (prompt.truncation)."]
    for sample, prompt in zip(taken.samples, taken.prompts, strict=True):
        assert prompt.tokens == (kept(whole[sample.id]) if sample.prompt != "short" else whole[sample.id])
        for shown in prompt.media:
            text = taken.codec.tokenizer.decode([prompt.tokens[place] for place in shown.spans[0]])
            assert text == f"<|vision_start|>{'<|image_pad|>' * 4}<|vision_end|>"


@pytest.fixture
def server():
    """Gives a picture, or sends the client on to the same server under another name."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            is_busy = self.path == "/busy" and asked.count("/busy") == 1
            self.send_response(503 if is_busy else {"/moved": 302, "/gone": 404}.get(self.path, 200))
            self.send_header("Location", f"http://localhost:{self.server.server_port}/elsewhere")
            self.end_headers()
            self.wfile.write(PICTURE)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        running.shutdown()


def test_a_url_is_fetched_only_from_a_host_that_the_config_lists(take_in, server, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    address, asked = server
    rows = [{"image": address + path, "prompt": "?"} | SPAN for path in ("/a.png?signature=hush", "/moved", "/gone")]
    rows.append({"prompt": "text"} | SPAN)
    refused = take_in(rows)
    assert asked == []
    assert set(dict(reasons(refused)).values()) == {
        "its URL is not fetched, because data.url_hosts does not list 127.0.0.1"
    }

    taken = take_in(rows, "data={url_hosts: 127.0.0.1, max_broken_share: 1}")
    assert np.array_equal(taken.codec.vision._pixels(taken.prompts[0].media[0]), blotches(0))
    assert sorted(asked) == ["/a.png?signature=hush", "/gone", "/moved"]
    assert reasons(taken) == [
        (2, "its URL is not fetched, because data.url_hosts does not list localhost"),
        (3, "its URL answers with status 404"),
    ]
    assert "hush" not in f"{refused.report} {taken.report} {taken.samples}"


def test_a_url_is_fetched_once_for_all_its_rows_and_again_after_a_passing_fault(take_in, server, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    address, asked = server
    rows = [{"image": f"{address}/busy", "prompt": f"{number}?"} | SPAN for number in range(9)]
    assert len(take_in(rows, "data.url_hosts=127.0.0.1").samples) == 9
    assert asked == ["/busy"] * 2


def test_a_users_format_leaves_no_medium_in_the_columns(take_in, tmp_path):
    (tmp_path / "own.py").write_text("def convert(row): return {**row, 'images': [row['picture']]}")
    file = write_parquet(tmp_path / "own.parquet", [{"picture": PICTURE, "question": "Is it at ftp://x?"} | SPAN])
    [sample] = take_in(file, f"data.format={tmp_path}/own.py:convert").samples
    assert sample.columns == {"picture": None, "images": [None], "question": "Is it at ftp://x?"} | SPAN
    assert sample.media[0].known.width == 84


def test_a_rows_crop_holds_wherever_its_video_is_named_and_an_odd_length_is_counted(take_in, tmp_path):
    write_video(tmp_path / "a b.mp4", numbered_frames(100))

    def chat(**part):
        return {"messages": [{"role": "user", "content": [{"type": "video", "video": "a b.mp4"} | part]}]}

    rows = [{"video": f"file://{tmp_path}/a%20b.mp4", "prompt": "?"}, chat(), chat(video_start=1)]
    taken = take_in([row | SPAN | {"video_start": 3, "video_end": 6, "duration": 3} for row in rows])
    assert [(s.media[0].known.first_frame, s.media[0].known.frames) for s in taken.samples] == [(30, 30)] * 2 + [
        (10, 90)
    ]
    assert [warning[:25] for warning in taken.report.warnings] == ["1 videos differ in length"]


def test_a_cache_that_cannot_be_written_only_costs_time(take_in, tmp_path):
    (tmp_path / "cache").touch()
    write_video(tmp_path / "a.mp4", numbered_frames(4))
    taken = take_in([{"video": "a.mp4", "prompt": "?"} | SPAN])
    assert numbers_on(taken.codec.vision._pixels(taken.prompts[0].media[0])) == [0, 1, 2, 3]


def test_a_text_model_is_never_asked_about_a_picture_that_it_cannot_see(tiny_model, tmp_path):
    rows = [
        {"prompt": "What does <image> do in SVG?"},
        {"prompt": "A transcript", "video": "its id"},
        {"prompt": "<image>Find x.", "images": ["a.png"]},
    ]
    taken = Intake(tmp_path, tiny_model, [row | SPAN for row in rows])
    assert [sample.prompt for sample in taken.samples] == [row["prompt"] for row in rows[:2]]
    assert "media can be given only to Qwen2-VL" in taken.report.set_aside[0].reason
    assert taken.report.warnings == ["1 rows have an image or video column, which this model is not shown."]


def test_one_question_on_different_pictures_can_be_held_out(take_in, tmp_path):
    rows = [verl_row("<image>Find x.", "1", [png(blotches(seed)[0])]) for seed in range(6)]
    report = take_in(write_parquet(tmp_path / "train.parquet", rows), GEO3K, "data.validation=2").report
    assert (report.train, report.validation) == (4, {"validation": 2})
    assert not any("flatter" in warning for warning in report.warnings)
