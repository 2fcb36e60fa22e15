"""An outside trainer's settings and its worker."""

import json
import shutil
from types import SimpleNamespace

import psutil
import pytest

from built_models.scripted_models import OPENS, byte_tokenizer
from common import USER_CODE, config_with, rows_of, run_worker, train_job, weights_of
from filterloop import plugins
from filterloop.api.outside import Round
from filterloop.config.loading import load_config, save_config
from filterloop.config.outside import filled
from filterloop.curriculum.feasibility import require_feasible
from filterloop.curriculum.outside import describe_unheeded
from filterloop.curriculum.warnings import destroyed
from filterloop.data.prompts.codec import PromptCodec
from filterloop.errors import BadInput, RetryableError, StageFailed
from filterloop.launch.protocol import Resources
from filterloop.launch.workers import Worker
from filterloop.records.checkpoints import TrainFolder
from filterloop.records.jobs import JobFolder, OutsideJob
from filterloop.records.outside import JOB_VARIABLE, OutsideFolder
from filterloop.records.samples import Sample, write_pool, write_samples
from filterloop.store.digests import Digests
from filterloop.store.home import Home
from filterloop.store.user_code import command_fingerprint
from filterloop.training.outside.handover import trl_file
from shell import are_gone, wait_for

PATHS = "{model} {data} {output}"


def command(text):
    return f"train.outside.command={text}"


def outside_job(folder, model, behaviour, *overrides):
    words = f"{{python}} {USER_CODE / 'trainer.py'} {PATHS} {behaviour}"
    job = train_job(folder, model, command(words), "train.outside.data=trl", *overrides)
    shared = {name: value for name, value in job if name in OutsideJob.model_fields and name != "kind"}
    return OutsideJob(**shared, data=None, values={"steps": 2, "round": 0}, folder=folder / "outside")


@pytest.fixture
def train(tmp_path, tiny_model, launcher):
    """Each call is another attempt at one stage."""

    def attempt(behaviour, *overrides, processes=1):
        shutil.rmtree(tmp_path / "job", ignore_errors=True)
        job = outside_job(tmp_path, tiny_model, behaviour, *overrides)
        return run_worker(job, tmp_path, Resources(processes=processes), launcher)

    return attempt


def log_of(folder):
    return JobFolder(folder / "job").log.read_text()


def notices(folder):
    return JobFolder(folder / "job").events.read_text()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([command("train {model} {data}")], "has no {output}"),
        ([command(f"train {PATHS} && merge")], "no shell runs it"),
        ([command(f"A=1 train {PATHS}")], "compute.train.env"),
        ([command(f"train {PATHS} 'open")], "No closing quotation"),
        ([command(f"train {PATHS} --hub-token abcdefghijkl")], "holds a secret"),
        ([command(f"train {PATHS} {{train.learning_rat}}")], "train.learning_rate"),
        ([command(f"train {PATHS} {{train.lora.rank}}")], "which is unset"),
        ([command(f"train {PATHS}"), "train.lora={}"], "train.lora does not reach"),
        ([command(f"train {PATHS}"), "train.carry.optimizer=true"], "train.carry"),
        ([command(f"train {PATHS}"), "train.checkpoint=best"], "gives one model"),
        ([command(f"train {PATHS}"), "train.outside.result=../x"], "inside {output}"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    with pytest.raises(BadInput) as refusal:
        require_feasible(config_with(*overrides))
    assert message in str(refusal.value)
    assert "abcdefghijkl" not in str(refusal.value)


def test_a_value_stays_one_word_and_other_braces_stay():
    words = ["--system={prompt.system}", "{a: 1}", "${data}", "{train.betas}"]
    values = {"prompt.system": "say {data}; rm x", "data": "file", "train.betas": [0.9, 0.99]}
    assert filled(words, values) == ["--system=say {data}; rm x", "{a: 1}", "${data}", "[0.9, 0.99]"]


def test_a_setting_that_does_not_reach_the_trainer_is_named():
    warning = describe_unheeded(config_with(command(f"train {PATHS} {{steps}}"), "train.loss.kl_weight=0.1"))
    assert "not given train.learning_rate, train.loss.kl_weight." in warning
    assert not describe_unheeded(config_with(command(f"train {PATHS} {{steps}} {{train.learning_rate}}")))


def test_it_runs_beside_its_config_also_after_a_resume(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/loop.yaml").write_text(f"extends: smoke\ntrain:\n  outside:\n    command: train {PATHS}")
    save_config(load_config(str(tmp_path / "mine/loop.yaml")), tmp_path / "saved.yaml")
    assert load_config(str(tmp_path / "saved.yaml")).train.outside.folder == str(tmp_path / "mine")


def test_the_key_holds_the_content_of_its_files_and_no_path(tmp_path):
    def key(name, **edited):
        files = {
            "main.py": "import helper",
            "helper.py": "",
            "a.yaml": "",
            "list.txt": "",
            "tool.py": "",
            "x.log": name,
        }
        (folder := tmp_path / name).mkdir()
        for file, text in files.items():
            (folder / file).write_text(edited.get(file.partition(".")[0], text))
        words = f"python {folder}/main.py config=a.yaml -m tool --log x.log {'long' * 100}.json {PATHS}"
        settings = config_with(
            command(words), f"train.outside.folder={folder}", f"train.outside.files={folder}/list.txt"
        )
        outside = settings.train.outside
        return command_fingerprint(outside, outside.command, Digests(Home(tmp_path / "home")))

    first = key("first")
    assert key("moved") == first
    for name in ("main", "helper", "a", "list", "tool"):
        assert key(name, **{name: "# edited"}) != first


def test_it_gets_the_pool_with_the_prompts_templates(train, tmp_path, tiny_model):
    train("saves", "prompt.template=Q: {prompt}", f"train.outside.folder={tmp_path}")
    rows = [json.loads(line) for line in (tmp_path / "outside/data/train.jsonl").read_text().splitlines()]
    assert [row["id"] for row in rows] == [row["id"] for row in rows_of(tmp_path / "pool.parquet")]
    assert all("Q: " in json.dumps(row["prompt"]) and len(row["answer"]) == 2 for row in rows)
    assert f'"folder": "{tmp_path}"' in log_of(tmp_path)
    assert weights_of(TrainFolder(tmp_path / "output").weights(2)) == weights_of(tiny_model)
    report = TrainFolder(tmp_path / "output").report
    assert (report.has_updated, destroyed(0, report.loss_over_guessing, config_with())) == (False, None)


def test_a_destroyed_model_is_noticed(train, tmp_path):
    train("destroys")
    report = TrainFolder(tmp_path / "output").report
    assert report.has_updated
    assert "Lower the outside" in destroyed(0, report.loss_over_guessing, config_with(command(f"train {PATHS}")))


def test_the_model_with_the_highest_step_is_taken(train, tmp_path):
    train("saves global_step_9/actor/hf,global_step_10/actor/hf")
    assert "taken from global_step_10/actor/hf" in notices(tmp_path)


@pytest.mark.parametrize("folders", ["step-1/actor,step-1/critic", "step-1,step-1/actor/../../final"])
def test_of_rival_models_the_user_names_one_without_training_again(train, tmp_path, folders):
    with pytest.raises(StageFailed, match=r"several models.*train\.outside\.result="):
        train(f"saves {folders}")
    train("fails", "train.outside.result=step-*/actor" if "critic" in folders else "train.outside.result=final")
    assert TrainFolder(tmp_path / "output").report.steps == 2


@pytest.mark.parametrize(
    ("behaviour", "message"),
    [
        ("fails", r"(?s)exited with status 1.*its own complaint"),
        ("saves-nothing", r"saved no model.*holds began"),
        ("loses-a-weight", "not whole.*lacks 2 of"),
        ("diverges", "has diverged"),
    ],
)
def test_no_bad_model_is_taken(train, tmp_path, behaviour, message):
    with pytest.raises(StageFailed, match=message):
        train(behaviour)
    assert not (tmp_path / "output").exists()


def test_a_program_that_is_missing_is_bad_input(train):
    with pytest.raises(BadInput, match="cannot run no-such-trainer"):
        train("saves", command(f"no-such-trainer {PATHS}"))


def test_a_silent_trainer_is_ended(train):
    with pytest.raises(RetryableError, match="made no progress"):
        train("hangs", "recovery.stall_minutes=0.05")


def test_nothing_that_it_started_is_left(train, tmp_path):
    train("leaves-a-daemon")
    [pid] = [int(line) for line in log_of(tmp_path).splitlines() if line.isdigit()]
    assert not psutil.pid_exists(pid) or are_gone([psutil.Process(pid)])


def test_one_that_saves_and_exits_at_a_signal_has_not_finished(train, tmp_path, tiny_model, launcher):
    job, output = outside_job(tmp_path, tiny_model, "saves-at-a-signal"), OutsideFolder(tmp_path / "outside").output
    worker = Worker("Training", job, JobFolder(tmp_path / "job"), Resources(), launcher)
    wait_for((output / "ready").exists)
    worker.cancel()
    assert weights_of(output)
    assert not (tmp_path / "output").exists()
    train("saves-at-a-signal")
    assert (output / "went-on").exists()


def test_a_step_that_is_taken_again_counts_once(train, tmp_path):
    with pytest.raises(RetryableError, match="SIGKILL"):
        train("is-killed-once")
    assert train("is-killed-once") == [{"loss": 0.5, "score": 0.5}] * 2
    [file] = TrainFolder(tmp_path / "output").all_rollouts()
    assert [(row["step"], row["score"]) for row in rows_of(file)] == [(n, score) for n in range(3) for score in (1, 0)]
    before, after = TrainFolder(tmp_path / "output").report.loss_over_guessing
    assert before == after


def test_its_processes_find_each_other(train, tmp_path):
    train("meets", processes=2)
    assert "taken from sum-3" in notices(tmp_path)


@pytest.fixture
def opening_job(tmp_path):
    """Its model's template opens the reasoning, and its tags are special tokens."""
    byte_tokenizer(OPENS).save_pretrained(tmp_path / "model")
    return outside_job(
        tmp_path, tmp_path / "model", "saves", "reward=[gsm8k, format]", "prompt.max_completion_tokens=9"
    )


def begin_round(job, folder, monkeypatch):
    write_samples(job.samples, [Sample("a", "Six sevens?", "42")])
    write_pool(job.pool, ["a"])
    job.write(file := folder / "job.json")
    OutsideFolder(job.folder).begin_attempt()
    monkeypatch.setenv(JOB_VARIABLE, str(file))


def test_a_trainers_episodes_reach_the_rewards_whole(tiny_model, tmp_path, monkeypatch):
    tools = USER_CODE / "tools.py"
    reward = f"reward=['{tools}:last_result', '{tools}:reached', gsm8k, environment]"
    job = outside_job(tmp_path, tiny_model, "saves", reward, f"environment={tools}:RewardingCounter")
    begin_round(job, tmp_path, monkeypatch)
    environments = [plugins.load(job.config.environment)() for _ in range(2)]
    for environment, target in zip(environments, (0, 1), strict=True):
        environment.reset(target)
    calling = {"role": "assistant", "content": "42", "tool_calls": [{"function": {"name": "step", "arguments": {}}}]}
    whole = [calling, {"role": "tool", "content": "42"}, {"role": "assistant", "content": "42"}]
    prompts = [[{"role": "user", "content": "Six sevens? Count."}]] * 2
    with Round() as this_round:
        assert this_round.reward([whole, [calling]], ["a"] * 2, environments=environments, prompts=prompts) == [3, 0]
    stored = OutsideFolder(job.folder).rollouts()
    assert stored[0].observation == " Count."
    assert [(json.loads(one.messages), one.turns, one.reward) for one in stored] == [(whole, 2, 4), ([calling], 1, 0)]


def test_a_trainers_state_reaches_the_reward_and_its_logs_come_back(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(
        "def f(completions, trainer_state, log_metric, log_extra):\n"
        "    log_metric('done', trainer_state.global_step / trainer_state.max_steps)\n"
        "    log_extra('count', [len(completions)])\n"
        "    return [1]\n"
    )
    begin_round(outside_job(tmp_path, tiny_model, "saves", f"reward={tmp_path}/own.py:f"), tmp_path, monkeypatch)
    logged, state = {}, SimpleNamespace(global_step=3, max_steps=4, epoch=None)
    with Round() as this_round:
        this_round.reward(["42"], ["a"], None, state, log_metric=logged.__setitem__, log_extra=logged.__setitem__)
    assert logged == {"logged/done": 0.75, "count": [1]}


def test_without_a_state_rollouts_follow_the_last_report(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(
        "def f(completions, trainer_state): return [trainer_state.global_step / trainer_state.max_steps]"
    )
    begin_round(job := outside_job(tmp_path, tiny_model, "saves", f"reward={tmp_path}/own.py:f"), tmp_path, monkeypatch)
    with Round() as this_round:
        for step in (1, 2):
            this_round.reward(["42"], id=["a"])
            this_round.report(step, 4)
        this_round.reward(["42"], id=["a"], trainer_state=SimpleNamespace(global_step=3, max_steps=4))
    assert [(one.step, one.reward) for one in OutsideFolder(job.folder).rollouts()] == [(0, 0), (1, 0.25), (3, 0.75)]


def test_a_trainers_completions_are_graded_as_whole_turns(opening_job, tmp_path, monkeypatch):
    begin_round(opening_job, tmp_path, monkeypatch)
    tokenizer = byte_tokenizer(OPENS)
    said = ["41?</think><answer>42</answer><|im_end|>", "It is 42, or", "42</think><answer>4</answer><|im_end|>"]
    tokens = [tokenizer.encode(text, add_special_tokens=False) for text in said]
    texts = [tokenizer.decode(one, skip_special_tokens=True) for one in tokens]
    with Round() as this_round:
        assert this_round.reward(texts, ["a"] * 3, tokens) == [2, 0, 1]
        parsed = [{"role": "assistant", "reasoning_content": "41?", "content": "<answer>42</answer>"}]
        assert this_round.reward([parsed, "So.</think>42"], ["a"] * 2) == [2, 1]


def test_trl_gets_text_where_its_messages_would_close_a_prefill(opening_job):
    prefilled = [{"role": "user", "content": "Sum?"}, {"role": "assistant", "content": "It is"}]
    samples = [Sample("a", "Six sevens?", "42"), Sample("b", prefilled, "42")]
    write_samples(opening_job.samples, samples)
    write_pool(opening_job.pool, ["a", "b"])
    codec = PromptCodec.for_job(opening_job)
    prompts = [json.loads(line)["prompt"] for line in trl_file(opening_job, codec).read_text().splitlines()]
    assert codec.tokenizer(prompts)["input_ids"] == list(map(codec.encode, samples))
