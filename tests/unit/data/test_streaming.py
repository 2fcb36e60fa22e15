"""Inference passes samples and rollouts through in parts, and comes to the same as it would whole."""

import random

import pyarrow as pa
import pytest

from common import infer_job, timeline_samples
from filterloop.records.chunks import ChunkQueue, size_after
from filterloop.records.samples import stream_samples, write_samples
from filterloop.records.stored import read_table, writing_table
from filterloop.rollouts import shard


def test_samples_come_in_the_order_asked_for(tmp_path):
    samples = timeline_samples(5000)
    write_samples(tmp_path / "samples", samples)
    asked = random.Random(0).choices(samples, k=3000)
    assert list(stream_samples(tmp_path / "samples")) == samples
    assert list(stream_samples(tmp_path / "samples", [sample.id for sample in asked])) == asked
    with pytest.raises(KeyError, match="nobody"):
        list(stream_samples(tmp_path / "samples", [samples[0].id, "nobody"]))


@pytest.mark.parametrize("rows", [0, 1, 2048, 5000])
def test_a_table_is_the_same_file_whatever_its_parts(tmp_path, rows):
    table = pa.table({"text": pa.array(map(str, range(rows)), pa.string())})
    for size in (7, 3000):
        with writing_table(tmp_path / str(size), table.schema) as append:
            for start in range(0, rows, size):
                append(table[start : start + size])
    assert read_table(tmp_path / "7").equals(table)
    assert (tmp_path / "7").read_bytes() == (tmp_path / "3000").read_bytes()


def test_an_idle_shard_exits_only_once_its_orchestrator_is_gone(tiny_model, tmp_path, monkeypatch):
    job = infer_job(tmp_path, tiny_model)
    queue, rests = ChunkQueue(job.queue), []
    queue.open()
    (ownership := queue.ownership()).acquire()

    def rest(*arguments):
        rests.append(arguments)
        assert len(rests) <= 3
        if len(rests) == 3:
            ownership.release()

    monkeypatch.setattr(shard, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(shard, "rest_after_looking", rest)
    shard.run(job, None)
    assert len(rests) == 3


def test_chunks_grow_with_a_large_wave_and_the_last_is_a_small_share_of_it():
    sizes, samples = [], 0
    while samples < 10_000_000:
        sizes.append(size_after(samples, 16))
        samples += sizes[-1]
        assert sizes[-1] == 16 or sizes[-1] < samples / 4096
    assert (set(sizes[:4096]), sizes[-1]) == ({16}, 1024)
    assert len(sizes) < 30_000
    assert size_after(10**7, 2000) == 2000
