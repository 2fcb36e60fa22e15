"""Making videos, images and data files, and taking them in."""

import io
import json
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from common import config_with, infer_job, shared, train_job, write_jsonl
from filterloop.data import intake
from filterloop.data.prompts.codec import PromptCodec
from filterloop.records.intake import Splits
from filterloop.records.jobs import IntakeJob, JobFolder
from filterloop.records.media import MediaAccess
from filterloop.records.samples import read_samples

SMALL_FRAMES = "media={min_frame_pixels: 3136}"
_BITS = 8


def numbered_frames(count, height=48, width=64):
    """Each frame spells its number in black and white bars, which survive compression and resizing."""
    bits = (np.arange(count)[:, None] >> np.arange(_BITS)) & 1
    row = np.repeat(bits, width // _BITS, axis=1).astype(np.uint8) * 255
    return np.ascontiguousarray(np.broadcast_to(row[:, None, :, None], (count, height, width, 3)))


def numbers_on(frames):
    columns = ((np.arange(_BITS) + 0.5) * frames.shape[2] / _BITS).astype(int)
    return ((frames[:, frames.shape[1] // 2, columns, 0] > 127) @ (1 << np.arange(_BITS))).tolist()


def blotches(seed, count=1, height=56, width=84):
    coarse = np.random.default_rng(seed).integers(0, 256, (count, 2, 2, 3), dtype=np.uint8)
    return coarse.repeat(height // 2, axis=1).repeat(width // 2, axis=2)


def write_video(path, frames, rate=10, *, milliseconds=None, codec="libx264", options=None, prepare=None, **muxer):
    """`milliseconds` gives each frame's time, for a variable rate. `prepare` may change the stream."""
    with av.open(str(path), "w", options=muxer) as container:
        stream = container.add_stream(codec, rate, options, height=frames.shape[1], width=frames.shape[2])
        if milliseconds:
            stream.codec_context.time_base = stream.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            if milliseconds:
                frame.pts, frame.time_base = milliseconds[index], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    return file.getvalue()


def verl_row(problem, truth, images=None, source="hiyouga/geometry3k", index=0):
    return {
        "data_source": source,
        "prompt": [{"role": "user", "content": problem}],
        **({} if images is None else {"images": [{"bytes": image, "path": None} for image in images]}),
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": truth},
        "extra_info": {"split": "train", "index": index, "answer": truth, "question": problem},
    }


def write_parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def geometry3k_rows():
    folder = shared("data/geometry3k")
    problems = map(json.loads, (folder / "problems.jsonl").read_text().splitlines())
    instruction = " Reason in <think> </think> tags, then put the answer in \\boxed{}."
    return [
        verl_row(row["problem"] + instruction, row["answer"], [(folder / row["image"]).read_bytes()], index=index)
        for index, row in enumerate(problems)
    ]


def mixed_rows(folder):
    """Every way in which a prompt can hold media. The first two have the same tokens and other pictures."""
    for seed in (0, 1):
        write_video(folder / f"{seed}.mp4", blotches(seed, 8), rate=2)
        (folder / f"{seed}.png").write_bytes(png(blotches(seed, 1, 56 + 28 * seed)[0]))
    write_video(folder / "uneven.mp4", blotches(2, 47), rate=7)
    write_video(folder / "still.mp4", blotches(3, 1))
    rows = [
        {"video": "0.mp4", "prompt": "When?"},
        {"video": "1.mp4", "prompt": "When?"},
        {"prompt": "No picture"},
        {"images": ["0.png", "1.png"], "prompt": "Is <image> like <image>?"},
        {"image": "1.png", "video": "uneven.mp4", "prompt": "<video>Find this: <image>"},
        {"video": "still.mp4", "prompt": "And this?"},
    ]
    return [row | {"id": f"train-{index}", "answer": [1, 2]} for index, row in enumerate(rows)]


class Intake:
    """The real stage, in this process."""

    def __init__(self, folder, model, rows, *overrides):
        files = write_jsonl(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
        self.overrides = (f"data={{train: {files}, validation: null, test: null}}", SMALL_FRAMES, *overrides)
        self.model, self.splits = model, Splits(folder / "intake")
        access = MediaAccess(cache=folder / "cache")
        job = IntakeJob(config=config_with(*self.overrides), tokenizer=model, output=self.splits.folder, media=access)
        intake.run(job, JobFolder(folder))
        self.report, self.samples = self.splits.report, read_samples(self.splits.file("train"))
        self.job_fields = {
            "media": self.splits.media_access(folder / "cache"),
            "longest_prompt_tokens": self.report.longest_prompt_tokens,
        }
        self.job = infer_job(folder, model, *self.overrides, **self.job_fields)
        self.codec = PromptCodec.for_job(self.job)
        self.prompts = [self.codec.prompt(sample) for sample in self.samples]

    def train_job(self, folder, *overrides, **changes):
        job = train_job(folder, self.model, *self.overrides, *overrides, **self.job_fields, **changes)
        return job.model_copy(update={"samples": self.splits.file("train"), "pool": self.splits.first_pool})
