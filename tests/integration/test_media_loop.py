"""Whole loops on images and video, through the command line."""

import json
import random
import shutil

import pytest
from mlflow import MlflowClient

from built_models.vision_models import QWEN
from common import USER_CODE, rows_of
from filterloop.toys.clips import RATE, SECONDS, draw_clip
from media_files import SMALL_FRAMES, geometry3k_rows, write_parquet, write_video

pytestmark = pytest.mark.loop

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SHORT = ["prompt.max_completion_tokens=6", "train={max_completion_tokens: 6, group_size: 2, learning_rate: 1e-3}"]
# A random model earns nothing from the recipes' own rewards.
WITH_NOISE = f"reward=[{USER_CODE}/rewards.py:varied, {{name: iou, shaping: true}}]"


def time_r1_checkout(folder, difficulties):
    """Rendered clips, laid out and described as Time-R1 has its own. Returns the folder of the training videos."""
    annotations, videos = folder / "dataset/timer1/annotations", folder / "dataset/timer1/videos"
    for made in (annotations, videos):
        made.mkdir(parents=True)
    train, benchmark = [], []
    for index, difficulty in enumerate([*difficulties, None, None]):
        clip, path = draw_clip(random.Random(index)), f"./dataset/timer1/videos/{index}.mp4"
        write_video(folder / path, clip.frames, RATE)
        (start, end), query = clip.spans["red"], "A red square is on screen."
        if difficulty is None:
            row = {"path": path, "question": query, "answer": f"{start}-{end}", "start": None, "end": None}
            benchmark.append(row | {"duration": SECONDS})
        else:
            row = {"video": path, "sentence": query, "timestamp": [start, end], "qid": f"train-{index}"}
            train.append(row | {"duration": SECONDS, "video_start": None, "video_end": None, "difficulty": difficulty})
    (annotations / "train_2k5.json").write_text(json.dumps(train))
    (annotations / "tvgbench.json").write_text(json.dumps(benchmark))
    return videos


def trained_order(result, number):
    [file] = (result.folder(number, "train") / "rollouts").iterdir()
    return list(dict.fromkeys(row["sample_id"] for row in rows_of(file)))


def engines_of(result):
    keys = (json.loads((result.folder(0, stage) / "key.json").read_text()) for stage in ("train", "infer"))
    return {key["inputs"]["runtime"]["engine"] for key in keys}


def on_engine(request, engine):
    python = request.getfixturevalue("vllm").python if engine == "vllm" else "null"
    return [f"infer.engine={engine}", f"train.python={python}", f"infer.python={python}"]


def test_the_time_r1_recipe_on_a_checkout_with_a_broken_video(cold_shell, vision_model):
    shell, videos = cold_shell, time_r1_checkout(cold_shell.folder, [10, 90, 50, 70, 30, 20])
    (videos / "5.mp4").write_bytes(b"")
    settings = [f"model={vision_model('qwen2_5_vl')}", *SHORT, SMALL_FRAMES, WITH_NOISE, "rounds=2"]
    settings += [
        "filter.policy=band",
        "score.temperature=1",
        "data.validation=dataset/timer1/annotations/tvgbench.json",
    ]
    options = [f"--set={setting}" for setting in settings]
    assert "1 broken (first: train_2k5.json, row 6" in shell("check", "time-r1", *options, status=2).stderr

    settings.append("data.max_broken_share=0.2")
    result = shell.run("time-r1", *settings)
    summary, first = result.json, result.json["rounds"][0]
    assert (summary["state"], summary["broken"], first["pool"]) == ("completed", 1, 5)
    assert "train-5" not in [row["id"] for row in rows_of(result.folder(0, "filter") / "decisions.parquet")]
    assert trained_order(result, 0) == [f"train-{index}" for index in (1, 3, 2, 4, 0)]
    scores = {row["id"]: row["score"] for row in rows_of(result.folder(0, "score") / "scores.parquet")}
    in_order = [scores[sample_id] for sample_id in trained_order(result, 1)]
    assert in_order == sorted(in_order, reverse=True) != in_order[::-1]

    names = {"mIoU", "R1@0.3", "R1@0.5", "R1@0.7", "avg"}
    assert set(first["validation_metrics"]["validation"]) == set(summary["test"]["best_metrics"]) == names
    client = MlflowClient(f"sqlite:///{shell.home}/mlflow/mlflow.db")
    logged = client.get_run(summary["mlflow_run"]).data.metrics
    assert {"baseline/mIoU", "validation/R1_at_0.5", "test/best/mIoU", "throughput"} < set(logged)

    training = next(stage["mlflow_run"] for stage in summary["stages"] if stage["name"] == "train")
    rates, generating, updating, stepping = (
        [metric.value for metric in sorted(client.get_metric_history(training, name), key=lambda m: m.step)]
        for name in ("throughput", "generation_seconds", "update_seconds", "step_seconds")
    )
    [file] = (result.folder(0, "train") / "rollouts").iterdir()
    tokens = sum(row["prompt_tokens"] + row["completion_tokens"] for row in rows_of(file) if row["step"] == 0)
    assert rates[0] == pytest.approx(tokens / stepping[0])
    assert 0 < generating[0] + updating[0] < stepping[0]
    assert first["throughput"] == pytest.approx(sum(rates) / 3)

    def states(*more):
        plan = shell("run", "time-r1", "--dry-run", "--json", *(f"--set={item}" for item in (*settings, *more))).json
        return plan["stages"][0], {stage["state"] for stage in plan["stages"]}

    shutil.copytree(shell.folder / "dataset", shell.folder / "copy/dataset")
    assert states("data.media_root=copy", "media.cache_gb=1")[1] == {"cached"}
    shutil.copy(videos / "0.mp4", videos / "5.mp4")
    assert states()[0]["why"] == [f"{videos}/5.mp4 has changed"]


@pytest.mark.slow
@pytest.mark.parametrize("family", QWEN)
def test_each_qwen_family_runs_both_recipes(cold_shell, vision_model, family):
    model = f"model={vision_model(family)}"
    time_r1_checkout(cold_shell.folder, [10, 90, 50])
    on_video = cold_shell.run("time-r1", model, *SHORT, "filter.policy=none", "rounds=2").json
    assert (on_video["state"], len(on_video["rounds"]), on_video["set_aside"]) == ("completed", 2, 0)

    (cold_shell.folder / "geo3k").mkdir()
    write_parquet(cold_shell.folder / "geo3k/train.parquet", geometry3k_rows()[:7])
    write_parquet(cold_shell.folder / "geo3k/test.parquet", geometry3k_rows()[7:])
    on_images = cold_shell.run("geo3k", model, *SHORT, "train.steps=2", "rounds=2", "prompt.max_tokens=2000").json
    assert (on_images["state"], [row["pool"] for row in on_images["rounds"]]) == ("completed", [7, 7])


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_real_smolvlm2_on_mp4_files(request, cold_shell, engine):
    time_r1_checkout(cold_shell.folder, [10, 90])
    settings = [
        f"model={SMOLVLM2}",
        *SHORT,
        "train={learning_rate: 1e-6, top_k: 0}",
        WITH_NOISE,
        "media.max_frames=2",
        "rounds=1",
    ]
    result = cold_shell.run("time-r1", *settings, "test.enabled=false", *on_engine(request, engine))
    assert (result.json["rounds"][0]["pool"], engines_of(result)) == (2, {engine})
    [step] = [json.loads(line) for line in (result.folder(0, "train") / "jobs/train/events.jsonl").open()]
    assert step["metrics"]["grad_norm"] > 0
    assert step["metrics"].get("engine_gap", 0) < 1e-3
    assert all(row["text"].strip() for row in rows_of(result.folder(0, "infer") / "train.parquet"))


@pytest.mark.slow
def test_real_smolvlm2_on_geometry3k_as_verls_parquet(cold_shell):
    (cold_shell.folder / "geo3k").mkdir()
    write_parquet(cold_shell.folder / "geo3k/train.parquet", geometry3k_rows()[:8])
    write_parquet(cold_shell.folder / "geo3k/test.parquet", geometry3k_rows()[8:])
    settings = [f"model={SMOLVLM2}", "prompt.max_completion_tokens=16", "media.max_image_pixels=262144"]
    settings += ["train={steps: 1, prompts_per_update: 4, group_size: 2, freeze_vision: true}"]
    result = cold_shell.run("geo3k", *settings)
    assert (result.json["state"], result.json["set_aside"], len(trained_order(result, 0))) == ("completed", 0, 8)
    assert [row["error"] for row in rows_of(result.folder(0, "infer") / "validation.parquet")] == [None] * 2


@pytest.mark.slow
def test_the_video_demo_learns_to_find_the_event_and_cannot_without_the_frames(cold_shell):
    seeing = cold_shell.run("demo-video").json["test"]
    assert seeing["best"] > max(0.85, seeing["start"] + 0.25)
    blanked = [
        f"data.{split}=generated:blank-clips:{n}" for split, n in (("train", 256), ("validation", 64), ("test", 128))
    ]
    blind = cold_shell.run("demo-video", *blanked).json["test"]
    print(seeing, blind)
    # No fixed answer has an expected IoU above 0.28.
    assert blind["best"] < 0.35
