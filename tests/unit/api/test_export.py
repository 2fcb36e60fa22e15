"""`filterloop export`, on one real loop and on records of runs that are put together here."""

import json
import shutil
import subprocess
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from click.testing import CliRunner
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor, AutoTokenizer

from built_models.vision_models import VISION_FAMILIES
from common import USER_CODE, config_with, timeline_rows
from filterloop.api.inspecting import inspect
from filterloop.api.running import run_to_resume
from filterloop.cli.main import main
from filterloop.config.loading import save_config
from filterloop.curriculum.selection import Standing
from filterloop.files.hashing import file_digest
from filterloop.models.loading import language_model_class
from filterloop.privacy import NO_USAGE_REPORTS
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.samples import read_ids, read_samples, write_pool
from filterloop.records.stored import write_table
from filterloop.records.summary import Best, RunSummary, StageSummary
from filterloop.runtime.state import LoopState, Pool, SavedState
from filterloop.store.home import Home
from filterloop.store.runs import RunRecord
from media_files import Intake, blotches, png, verl_row, write_parquet, write_video
from shell import Shell
from stored_runs import publishing, write_model
from table_files import read_rows, write_rows

TEMPLATE = "{% for message in messages %}Q: {{ message.content }}{% endfor %} A:"
TOKENS = [[5, 9, 7, 11]]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FILTERLOOP_HOME", str(tmp_path / "home"))
    return Home.locate()


def export(*options, status=0):
    result = CliRunner().invoke(main, ["export", "--json", *map(str, options)])
    assert result.exit_code == status, result.output
    return result.stderr if status else json.loads(result.stdout)


def logits(folder, base=None):
    model = language_model_class(Path(base or folder)).from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor(TOKENS)).logits.detach()


def assert_stands_alone(folder, home):
    files = [path for path in folder.rglob("*") if not path.is_dir()]
    assert not [file for file in files if file.is_symlink() or file.stat().st_nlink > 1 or ".partial" in str(file)]
    assert not [file for file in files if str(home).encode() in file.read_bytes()]


def record(home, name="run", *overrides, best=None, **fields):
    best = best and Best(round=None, validation=0.5, path=str(best))
    run = RunRecord(
        home, RunSummary(run=name, config="smoke", started=name, best=best, **{"state": "completed"} | fields)
    )
    with run.alive():
        save_config(config_with(*overrides), run.files.config)
    return run.files


def record_pool(home, intake, files, places, *overrides, scores=None):
    """A run whose first pool has the samples at these places."""
    folder, start = intake.splits.folder, Checkpoint(model=intake.model)
    (folder / "key.json").write_text(json.dumps({"inputs": {"data": {"train": list(map(file_digest, files))}}}))
    write_pool(folder / "kept", ids := [intake.samples[place].id for place in places])
    if scores:
        write_table(folder / "scores", pa.table({"id": ids, "score": scores}))
    stages = [StageSummary(round=None, name="intake", state="computed", path=str(folder))]
    run = record(home, "run", *intake.overrides, *overrides, stages=stages)
    pool = Pool(folder / "kept", len(ids), {}, scores and folder / "scores")
    SavedState(state=LoopState(start, pool, Standing(), start), yardstick="").write(run.state_before(0))


def with_adapter(base, folder):
    torch.manual_seed(0)
    settings = LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    get_peft_model(language_model_class(base).from_pretrained(base), settings).save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.loop
def test_a_loops_model_and_pools_outlive_its_store(cold_shell, monkeypatch):
    shell, folder = cold_shell, cold_shell.folder
    rows = [{"Task": f"={row['messages'][0]['content']}", "Answer": row["answer"]} for row in timeline_rows(12, "mine")]
    first, second = write_rows(folder / "in-1.csv", rows[:6]), write_rows(folder / "in-2.csv", rows[6:])
    settings = ["data={train: 'in-*.csv', validation: null, test: null, columns: {prompt: Task}}", "rounds=1"]
    settings += [f"reward={USER_CODE}/rewards.py:varied", "train={lora: {rank: 4}, learning_rate: 0.03}"]
    settings += ["filter={policy: random, max_samples: 5}", f"prompt.chat_template={json.dumps(TEMPLATE)}"]
    run = shell.run("smoke", *settings)
    monkeypatch.chdir(folder)
    monkeypatch.delenv("FILTERLOOP_HOME", raising=False)

    write_rows(folder / "in-0.csv", rows[:1])
    merged, adapter = export("--merge"), export("--round", 0, "--out", "adapter")
    pool = read_samples(
        run.folder(None, "intake") / "train.parquet", read_ids(run.folder(0, "filter") / "pool.parquet")
    )
    assert merged["pool"]["paths"] == [f"{folder}/export-{run.json['run']}/pool-1.csv"]
    read_back = inspect(*merged["pool"]["paths"], columns={"prompt": "Task"}).samples
    assert [(sample.id, sample.prompt) for sample in read_back] == [(sample.id, sample.prompt) for sample in pool]
    whole = read_rows(first) + read_rows(second)
    assert read_rows(folder / "adapter/pool-0.csv") == [row | {"Task": f"'{row['Task']}"} for row in whole]

    assert "is there already" in export(status=2)
    assert "no pool for round 2. The last is that of 1" in export("--round", 2, "--out", "no", status=2)
    write_rows(second, rows[7:])
    assert "in-*.csv has changed" in export("--out", "no", status=2)
    for file in folder.glob("in-*"):
        file.unlink()
    assert "in-*.csv is gone" in export("--out", "no", status=2)
    assert not (folder / "no").exists()

    expected = logits(run.json["best"]["path"])
    shutil.rmtree(shell.home)
    assert adapter["model"]["base"] == str(folder / "adapter/base")
    assert not torch.allclose(logits(adapter["model"]["base"]), expected, atol=1e-2)
    for model in (Path(merged["model"]["path"]), Path(adapter["model"]["path"])):
        assert_stands_alone(model.parent, shell.home)
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)
        chat = AutoTokenizer.from_pretrained(model).apply_chat_template(
            [{"role": "user", "content": "x"}], tokenize=False
        )
        assert chat == "Q: x A:"
    assert not (Path(merged["model"]["path"]) / "adapter_config.json").exists()


@pytest.mark.loop
def test_whole_weights_and_generated_data(warm_shell, smoke, tmp_path):
    said = warm_shell("export", smoke.json["run"], "--out", tmp_path, "--round", 1).stdout
    assert f"The pool for round 1 has {smoke.json['rounds'][1]['pool']} samples" in said
    rows = {row["id"]: row for row in timeline_rows(32, "train")}
    pool = read_ids(smoke.folder(0, "filter") / "pool.parquet")
    assert read_rows(tmp_path / "pool-1.jsonl") == [rows[name] for name in pool]
    assert_stands_alone(tmp_path, warm_shell.home)
    assert torch.equal(logits(tmp_path / "model"), logits(smoke.json["best"]["path"]))


def test_a_starting_model_from_the_hubs_cache_is_copied_and_an_adapter_names_it(home, tmp_path, tiny_model):
    (snapshot := tmp_path / "models--ann--small/snapshots" / ("c" * 40)).mkdir(parents=True)
    for file in tiny_model.iterdir():
        (snapshot / file.name).symlink_to(file)
    for name in ("optimizer.pt", "training_args.bin", "pytorch_model.bin", "LICENSE"):
        (snapshot / name).touch()
    record(home, "1", best=snapshot, starting_model=[str(snapshot)])
    assert export("--only", "model", "--merge")["model"]["round"] is None
    copied = {file.name for file in Path("export-1/model").iterdir()}
    assert copied == {file.name for file in tiny_model.iterdir()} | {"LICENSE"}
    assert_stands_alone(Path("export-1"), home.folder)

    adapter = with_adapter(tiny_model, tmp_path / "adapter")
    record(home, "2", "prompt.system=Be brief.", best=adapter, starting_model=[str(snapshot), str(adapter)])
    assert "prompt.system" in export("--only", "model")["model"]["notes"][1]
    settings = json.loads(Path("export-2/model/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("ann/small", "c" * 40)
    assert AutoTokenizer.from_pretrained("export-2/model").chat_template


@pytest.mark.parametrize("links_each_file", [False, True])
def test_a_base_that_is_in_the_store_by_a_link_is_copied(home, tmp_path, links_each_file):
    with publishing(home, "train") as stage:
        stored, link = write_model(stage / "model"), tmp_path / "best"
    if links_each_file:
        shutil.copytree(stored, link, copy_function=lambda file, copy: Path(copy).symlink_to(file))
    else:
        link.symlink_to(stored)
    record(home, best=write_model(tmp_path / "adapter", base=link))
    base = Path(export("--only", "model")["model"]["base"])
    shutil.rmtree(home.folder)
    assert (base / "model.safetensors").read_bytes() == b"weights"


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.slow] * (name != "qwen2_5_vl")) for name in VISION_FAMILIES]
)
def test_a_vision_models_adapter_is_merged_and_gets_its_processor(home, tmp_path, vision_model, family):
    base = vision_model(family)
    record(home, "run", f"prompt.chat_template={json.dumps(TEMPLATE)}", best=with_adapter(base, tmp_path / "adapter"))
    model = Path(export("--only", "model", "--merge")["model"]["path"])
    torch.testing.assert_close(logits(model), logits(tmp_path / "adapter", base), atol=1e-4, rtol=0)
    assert not torch.allclose(logits(model), logits(base), atol=1e-2)
    processor = AutoProcessor.from_pretrained(model)
    assert processor.image_processor.to_dict() == AutoProcessor.from_pretrained(base).image_processor.to_dict()
    assert processor.chat_template == TEMPLATE


def types_in(folder):
    return {weight.dtype for file in Path(folder).glob("*.safetensors") for weight in load_file(file).values()}


@pytest.mark.lengthy
def test_dtype_rounds_whole_weights_once_and_refuses_what_overflows(home, tmp_path, tiny_model):
    record(home, "1", best=tiny_model)
    model = export("--only", "model", "--dtype", "bfloat16")["model"]["path"]
    weights = load_file(tiny_model / "model.safetensors")
    loaded = language_model_class(Path(model)).from_pretrained(model)
    assert types_in(model) == {loaded.dtype} == {torch.bfloat16}
    assert all(torch.equal(loaded.state_dict()[name], weight.bfloat16()) for name, weight in weights.items())
    assert {file.name for file in Path(model).iterdir()} == {file.name for file in tiny_model.iterdir()}
    assert len({file.stat().st_mode for file in Path(model).iterdir()}) == 1

    large = shutil.copytree(tiny_model, tmp_path / "large")
    save_file({name: 1e6 * weight for name, weight in weights.items()}, large / "model.safetensors")
    record(home, "2", best=large)
    assert "too large for float16" in export("--only", "model", "--dtype", "float16", status=2)
    assert not Path("export-2/model").exists()


@pytest.mark.lengthy
@pytest.mark.parametrize("options", [[], ["--merge"]])
def test_dtype_applies_to_an_adapter_and_to_every_part_of_a_merged_model(home, tmp_path, vision_model, options):
    base = vision_model("qwen2_5_vl")
    record(home, best=with_adapter(base, tmp_path / "adapter"))
    model = Path(export("--only", "model", "--dtype", "float16", *options)["model"]["path"])
    assert types_in(model) == {torch.float16}
    torch.testing.assert_close(logits(model, base), logits(tmp_path / "adapter", base), atol=5e-3, rtol=0)
    if options:
        assert {one.dtype for one in language_model_class(model).from_pretrained(model).parameters()} == {torch.float16}


@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.parametrize("family", [None, "qwen2_5_vl"])
def test_vllm_loads_a_merged_model_and_says_what_the_adapter_says(
    home, tmp_path, tiny_model, vision_model, vllm, family
):
    base = vision_model(family) if family else tiny_model
    record(home, best=with_adapter(base, tmp_path / "adapter"))
    model = export("--only", "model", "--merge")["model"]["path"]
    program = f"""
from vllm import LLM, SamplingParams
engine = LLM({model!r}, dtype="float32", enforce_eager=True, max_model_len=256, skip_mm_profiling=True)
settings = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
[answer] = engine.generate({{"prompt_token_ids": {TOKENS[0]}}}, settings)[0].outputs
assert engine.chat([{{"role": "user", "content": "When?"}}], settings)[0].outputs[0].token_ids
print("Said:", answer.token_ids[0], answer.cumulative_logprob)
"""
    variables = {"TORCH_COMPILE_DISABLE": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    environment = Shell(tmp_path, NO_USAGE_REPORTS | variables).environment
    done = subprocess.run([vllm.python, "-c", program], env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    token, logprob = done.stdout.partition("Said:")[2].split()[:2]
    expected = logits(tmp_path / "adapter", base)[0, -1].log_softmax(-1)
    assert (int(token), float(logprob)) == (expected.argmax(), pytest.approx(expected.max().item(), abs=1e-3))


def test_verls_parquet_keeps_its_images_and_comes_from_its_url_again(home, tmp_path, vision_model):
    rows = [verl_row(f"<image>What is {n}?", str(n), [png(blotches(n, 1)[0])], index=n) for n in range(4)]
    file = write_parquet(tmp_path / "train.parquet", rows)
    intake = Intake(tmp_path, vision_model("qwen2_5_vl"), file, "reward=exact_match")
    fsspec.filesystem("memory").pipe("/export/train.parquet", file.read_bytes())
    record_pool(home, intake, [file], [3, 0], "data.train=memory://export/train.parquet")
    pool = export("--only", "pool")["pool"]
    assert pq.read_table(*pool["paths"]).equals(pq.read_table(file).take([3, 0]))
    assert pool["notes"] == []


def test_time_r1s_json_gets_the_new_difficulty_and_a_word_on_its_videos(home, tmp_path, vision_model):
    write_video(tmp_path / "a.mp4", blotches(0, 8), rate=2)
    rows = [{"video": "a.mp4", "sentence": "It moves.", "timestamp": [n, 4], "difficulty": 9.0} for n in range(3)]
    intake = Intake(tmp_path, vision_model("qwen2_5_vl"), file := write_rows(tmp_path / "train.json", rows))
    record_pool(home, intake, [file], [2, 0], scores=[0.35, None])
    [note] = export("--only", "pool")["pool"]["notes"]
    assert read_rows(Path("export-run/pool-0.json")) == [rows[2] | {"difficulty": 35.0}, rows[0]]
    assert f"still start at {tmp_path}." in note


def test_sources_of_two_formats_give_a_part_each(home, tmp_path, tiny_model):
    rows = [{"prompt": f"Why {n}?", "answer": f"{n}"} for n in range(4)]
    files = [write_rows(tmp_path / "a.tsv", rows[:2]), write_rows(tmp_path / "b.json", rows[2:])]
    intake = Intake(tmp_path, tiny_model, files[0], f"data.train=[{files[0]}, {files[1]}]", "reward=exact_match")
    record_pool(home, intake, files, [1, 3, 0])
    pool = export("--only", "pool")["pool"]
    assert [read_rows(Path(path)) for path in pool["paths"]] == [[rows[1], rows[0]], [rows[3]]]
    assert "differ in format" in pool["notes"][0]


def test_a_finished_scoring_is_not_the_latest_run(home, tiny_model):
    record(home, "1", only_scores=True)
    assert "only scores" in export(status=2)
    record(home, "2", best=tiny_model)
    record(home, "3", only_scores=True)
    assert export("--only", "model")["run"] == run_to_resume(None).name == "2"
    record(home, "4", only_scores=True, state="failed")
    assert run_to_resume(None).name == "4"


@pytest.mark.parametrize(
    ("best", "options", "message"),
    [
        (None, [], "no best model yet"),
        (None, ["--only", "pool"], "no pool with samples"),
        ("/nowhere", [], "which are gone"),
        (None, ["--only", "pool", "--merge"], "leaves that one out"),
        (None, ["--only", "pool", "--dtype", "bfloat16"], "leaves that one out"),
        (None, ["--public"], "Add --push-to-hub"),
        (None, ["--out", "home/stages/mine"], "must not change"),
    ],
)
def test_what_cannot_be_exported(home, best, options, message):
    record(home, best=best)
    assert message in export(*options, status=2)
