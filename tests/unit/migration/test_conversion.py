import json
import runpy
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from common import REPOSITORY
from filterloop.cli.init import init
from filterloop.cli.main import main
from filterloop.config.fields import flatten
from filterloop.config.loading import load_config
from filterloop.migration.conversion import convert
from filterloop.migration.systems import SYSTEMS
from filterloop.records.samples import Sample
from filterloop.rewards.attempts import Attempt
from filterloop.rewards.functions import load_reward
from launch_commands import COMMANDS
from manual import blocks, commands

ROLE = "actor_rollout_ref"
SECRET = "hf_Zq81LmNo0pRs7TuVwXy3AbCdEf"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_init(system, more="", out="mine.yaml", status=0, base=True):
    words = [*(COMMANDS[system] if base else ()), *shlex.split(more)]
    result = CliRunner().invoke(main, ["init", "--from", system, "--out", out, "--", *words])
    assert result.exit_code == status, result.output
    return result.output


def settings_of(config):
    return dict(flatten(config.model_dump(mode="json")))


def converted(system, more=""):
    run_init(system, more)
    return load_config("mine.yaml")


def verdicts(system, more):
    outcomes = convert(SYSTEMS[system], [*COMMANDS[system], *shlex.split(more)]).outcomes
    return {outcome.argument: outcome.verdict for outcome in outcomes}


@pytest.mark.parametrize(
    ("system", "recipe", "departures"),
    [
        ("verl", "geo3k", {"reward", "train.engine", "infer.vllm", "infer.vllm.mm_processor_cache_gb"}),
        ("time-r1", "time-r1", {"media.cache_gb"}),
        # The recipe trains its own reward model, and has a round for each epoch.
        (
            "align-anything",
            "ppo-video",
            {"reward", "train.ppo.critic", "rounds", "train.epochs"}
            | {"train.carry.optimizer", "train.carry.reference"},
        ),
    ],
)
def test_a_systems_script_gives_our_recipe_for_it(system, recipe, departures):
    config, expected = converted(system), load_config(recipe)
    ours, theirs = settings_of(config), settings_of(expected)
    inputs_and_hardware = ("model", "data.", "align", "compute.", "train.ppo.ptx.data")
    differing = {key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)}
    assert {key for key in differing if not key.startswith(inputs_and_hardware)} == departures
    assert config.rounds * config.train.steps_in_round(999) == expected.rounds * expected.train.steps_in_round(999)
    assert expected.align or config.reward[: len(expected.reward)] == expected.reward
    assert "curriculum on" in Path("mine.yaml").read_text()


@pytest.mark.parametrize("system", SYSTEMS)
def test_every_argument_is_accounted_for(system):
    more = "actor.unheard_of=1" if system == "verl" else "--unheard_of 1"
    printed = run_init(system, f"{more} --verbose")
    names = [word.lstrip("+").partition("=")[0] for word in COMMANDS[system] if word.startswith("-") or "=" in word]
    assert [name for name in names if f"  {name}:" not in printed and f"  {name} ->" not in printed] == []
    assert "unheard_of: filterloop does not know it" in printed.partition("Unsupported (2):")[2]
    assert "# Unsupported: --verbose." in Path("mine.yaml").read_text()


@pytest.mark.parametrize(
    ("system", "more", "expected"),
    [
        ("verl", "trainer.total_training_steps=null", {"train.epochs": 25, "train.steps": None}),
        ("verl", "data.filter_overlong_prompts=False data.truncation=left", {"prompt.truncation": "left"}),
        (
            "verl",
            f"algorithm.adv_estimator=gae {ROLE}.actor.use_kl_loss=False critic.model.path=./policy",
            {"train.algorithm": "ppo", "train.ppo.critic": "policy", "train.ppo.kl_weight": 0}
            | {"train.ppo.gae_lambda": 1, "train.ppo.value_clip": 0.5, "train.ppo.average": "token-mean"},
        ),
        (
            "verl",
            f"{ROLE}.actor.policy_loss.loss_mode=gspo {ROLE}.actor.clip_ratio_high=4e-4",
            {"train.loss.average": "seq-mean-token-mean", "train.loss.dual_clip": None, "train.loss.clip_high": 4e-4},
        ),
        (
            "verl",
            f"{ROLE}.model.lora_rank=8 {ROLE}.model.target_modules=[q_proj,k_proj]",
            {"train.lora.rank": 8, "train.lora.alpha": 16, "train.lora.modules": ["q_proj", "k_proj"]},
        ),
        (
            "verl",
            "+data.apply_chat_template_kwargs={enable_thinking:false} data.prompt_key=task",
            {"prompt.chat_template_args.enable_thinking": False, "data.columns.prompt": "task"},
        ),
        (
            "trl",
            "",
            {"rounds": 1, "filter.policy": "none", "train.epochs": 3, "train.prompts_per_step": 8}
            | {"train.schedule.kind": "linear", "prompt.max_completion_tokens": 512, "train.save_steps": 500},
        ),
        (
            "trl",
            "--steps_per_generation 4 --num-iterations=2 --max_steps 80 --warmup_steps 16 --save_steps 0.5",
            {"train.prompts_per_step": 32, "train.prompts_per_update": 8, "train.passes": 2, "train.steps": 10}
            | {"train.schedule.warmup_steps": 2, "train.save_steps": 5},
        ),
        ("trl", "--loss_type cispo", {"train.loss.kind": "cispo", "train.loss.clip_high": 4}),
        ("trl", "--epsilon 0.1 --beta 0.1", {"train.loss.clip_high": 0.1, "train.loss.kl": "k3+"}),
        ("trl", "--use_vllm", {"train.loss.importance": "sequence-mask", "train.loss.importance_cap": 3}),
        ("trl", "--no_shuffle_dataset --scale_rewards none", {"train.order": "pool", "train.loss.scale_advantages": 0}),
        (
            "trl",
            "--save_strategy no --accelerate_config zero3",
            {"train.save_steps": None, "compute.strategy": "zero3"},
        ),
        (
            "trl",
            "--dataset_name owner/sums --dataset_config main --eval_strategy steps",
            {"data.train": ["hf://datasets/owner/sums/main#train"]},
        ),
        ("time-r1", "--is_early_stopping false", {"rounds": 1, "train.epochs": 5, "train.checkpoint": "latest"}),
        ("time-r1", "--use_peft --use_grpo", {"train.freeze_vision": 0, "train.loss.average": "seq-mean-token-mean"}),
        (
            "align-anything",
            "--module align_anything.trainers.text_to_text.ppo --adam_betas 0.8,0.9 --train_cfgs:epochs 2",
            {"train.learning_rate": 1e-5, "train.prompts_per_step": 8, "train.betas": [0.8, 0.9], "train.epochs": 2},
        ),
    ],
)
def test_what_arguments_become(system, more, expected):
    found = settings_of(converted(system, more))
    assert {key: found[key] for key in expected} == expected


BY_STEPS = "--eval_strategy steps"
HELD_OUT = f"{BY_STEPS} --eval_datasets ./held --eval_interval 40"
SPLIT = "--per_device_prompt_batch_size 4 --per_device_train_batch_size 1 --update_iters 2"


@pytest.mark.parametrize(
    ("system", "more", "steps"),
    [
        ("trl", f"{BY_STEPS} --eval_steps 50", 50),
        ("trl", f"{BY_STEPS} --eval_steps 50 --steps_per_generation 4", 13),
        ("trl", f"{BY_STEPS} --eval_steps 0.25 --max_steps 80", 20),
        ("trl", f"{BY_STEPS} --eval_steps 0.25", None),
        ("trl", f"{BY_STEPS} --logging_steps 7", 7),
        ("trl", "--eval_strategy epoch --eval_steps 50", None),
        ("time-r1", f"{BY_STEPS} --eval_steps 50", None),
        ("align-anything", HELD_OUT, 40),
        ("align-anything", f"{HELD_OUT} --gradient_accumulation_steps 4", 10),
        ("align-anything", f"{HELD_OUT} {SPLIT}", 20),
        ("align-anything", f"{HELD_OUT} {SPLIT} --module align_anything.trainers.text_to_text.ppo", 5),
        ("align-anything", f"{HELD_OUT} --eval_strategy epoch", None),
        ("align-anything", BY_STEPS, None),
    ],
)
def test_the_interval_of_validation_is_counted_in_our_steps(system, more, steps):
    assert converted(system, more).train.eval_steps == steps


def test_align_anythings_interval_of_saving_is_counted_in_our_steps():
    assert converted("align-anything", "--save_interval 300 --gradient_accumulation_steps 4").train.save_steps == 75


@pytest.mark.parametrize(
    ("system", "more", "verdict"),
    [
        ("verl", "trainer.critic_warmup=0", "needless"),
        ("verl", "trainer.critic_warmup=5", "unsupported"),
        ("verl", "critic.optim.lr=1e-5", "needless"),
        ("verl", "algorithm.adv_estimator=remax", "unsupported"),
        ("verl", "algorithm.use_kl_in_reward=True", "unsupported"),
        ("verl", "trainer.logger=[wandb,swanlab]", "unsupported"),
        ("verl", "--config-name=ppo_megatron_trainer", "unsupported"),
        ("trl", "--loss_type=sapo", "unsupported"),
        ("trl", "--num_train_epochs=0.5", "unsupported"),
        ("trl", "--lora_r=4", "needless"),
        ("time-r1", "--slide_window=true", "unsupported"),
        ("align-anything", "--normalize_reward=True", "unsupported"),
    ],
)
def test_a_verdict_goes_by_the_value(system, more, verdict):
    assert verdicts(system, more)[more.partition("=")[0]] == verdict


@pytest.mark.parametrize("prefix", ["", "reward."])
def test_verls_custom_reward_grades_under_either_name(prefix):
    Path("mine.py").write_text("def f(solution_str, ground_truth, wrong): return solution_str == ground_truth or wrong")
    function = f"{prefix}custom_reward_function"
    said = run_init("verl", f"{function}.path=mine.py {function}.name=f +{function}.reward_kwargs.wrong=0.25")
    assert "range: [-1, 1]" in said
    [part] = load_config("mine.yaml").reward
    assert load_reward(part)(Sample("a", [], "42"), [Attempt("42", []), Attempt("41", [])]) == [1, 0.25]


@pytest.mark.parametrize(
    ("later", "earlier"),
    [
        (
            "reward.reward_model.enable=True reward.reward_model.model_path=owner/judge reward.num_workers=2",
            "reward_model.enable=True reward_model.model.path=owner/judge",
        ),
        (
            "reward.reward_manager.name=dapo +reward.reward_kwargs.overlong_buffer_cfg={enable:true,len:64}",
            "reward_model.reward_manager=dapo +reward_model.reward_kwargs.overlong_buffer_cfg={enable:true,len:64}",
        ),
        ("reward_manager.name=batch", "reward_model.reward_manager=batch"),
    ],
)
def test_verls_later_names_for_rewards_mean_what_the_earlier_ones_do(later, earlier):
    one, other = (convert(SYSTEMS["verl"], [*COMMANDS["verl"], *words.split()]) for words in (later, earlier))
    assert one.settings == other.settings
    assert "unsupported" not in {outcome.verdict for outcome in one.outcomes}


def test_trls_defaults_are_those_of_the_installed_trl():
    from dataclasses import fields

    from trl import GRPOConfig, ModelConfig

    real = {field.name: field.default for kind in (GRPOConfig, ModelConfig) for field in fields(kind)}
    rows = [row for row in SYSTEMS["trl"].rows if row.verdict == "mapped"]
    ours = {
        flag: default for row in rows for flag in row.flags if (default := SYSTEMS["trl"].default(flag)) is not None
    }
    assert len(ours.keys() & real.keys()) > 30
    assert {flag: real.get(flag, default) for flag, default in ours.items()} == ours


def test_files_that_the_arguments_name_are_read():
    Path("run.yaml").write_text("beta: 0.5\ntemperature: 0.5\nmin_p: 0.1\ndatasets: [{path: json, data_files: a.json}]")
    Path("launch.yaml").write_text("num_processes: 2\ndeepspeed_config: {zero_stage: 2}")
    given = "--model_name_or_path m --reward_funcs my.rewards.right --config run.yaml --config_file launch.yaml"
    assert "min_p: Sampling" in run_init("trl", f"{given} --temperature 0.7", base=False)
    config = load_config("mine.yaml")
    assert (config.train.loss.kl_weight, config.train.temperature, config.train.prompts_per_step) == (0.5, 0.7, 2)
    assert (config.reward[0].name, config.compute.strategy) == ("my.rewards:right", "zero2")
    assert config.data.train == [str(Path("a.json").absolute())]

    Path("own.yaml").write_text(f"defaults: [ppo_trainer, _self_]\n{ROLE}: {{actor: {{ppo_epochs: 3}}}}")
    run_init("verl", "--config-path . --config-name own", out="verl.yaml")
    assert load_config("verl.yaml").train.passes == 3

    Path("hosts").write_text("a slots=4\nb slots=2\n")
    Path("zero3_offload.json").write_text(json.dumps({"zero_optimization": {"stage": 2}}))
    words = [word for word in COMMANDS["time-r1"] if "nproc" not in word]
    settings = convert(SYSTEMS["time-r1"], [*words, "--hostfile", "hosts"]).settings
    assert (settings["train.prompts_per_step"], settings["compute.deepspeed"]) == (6, "zero3_offload.json")


def test_paths_keep_their_meaning_in_a_config_in_another_folder():
    Path("configs").mkdir()
    run_init("align-anything", out="configs/mine.yaml")
    assert load_config("configs/mine.yaml") == converted("align-anything")


@pytest.mark.parametrize(
    ("system", "more", "status"),
    [
        ("trl", f"--hub_token {SECRET} --other={SECRET} --bf16 {SECRET} HF_TOKEN={SECRET}", 0),
        ("trl", f"--loss_type {SECRET} --report_to {SECRET}", 0),
        ("trl", f"--learning_rate {SECRET}", 2),
        ("trl", f"--dataset_name https://me:{SECRET}@host/rows.csv", 2),
        ("trl", f"--dataset_name https://host/rows.csv?token={SECRET}", 2),
        ("trl", f"--deepspeed {SECRET}", 0),
        ("verl", f"+ray_kwargs.ray_init.runtime_env.env_vars.HF_TOKEN={SECRET} {SECRET}", 0),
        ("verl", f"+{ROLE}.rollout.engine_kwargs.vllm.hf_token={SECRET}", 0),
        ("verl", f"custom_reward_function.path=r.py +custom_reward_function.reward_kwargs.api_key={SECRET}", 0),
        ("verl", f"+data.apply_chat_template_kwargs.password={SECRET[3:]}", 2),
    ],
)
def test_a_secret_is_neither_shown_nor_written(system, more, status):
    printed = run_init(system, more, status=status)
    assert SECRET[3:] not in printed + "".join(file.read_text() for file in Path().iterdir())
    if status == 0 and "kwargs.ray" not in more and system == "verl":
        assert "Export it as FILTERLOOP_SECRET_" in printed
        load_config("mine.yaml")


@pytest.mark.parametrize(
    ("system", "more", "message"),
    [
        ("verl", "data.train_batch_size=many", "data.train_batch_size takes a whole number"),
        ("verl", "data.train_batch_size=-1", "(from data.train_batch_size)"),
        ("verl", "'data.max_prompt_length=${other}'", "Write the value out"),
        ("verl", f"{ROLE}.model.path=", f"Add {ROLE}.model.path"),
        ("trl", "--max_steps", "--max_steps takes a whole number"),
        ("trl", "--num_generations 0", "--num_generations must be above 0"),
        ("trl", "--num_generations 5", "no multiple of --num_generations"),
        ("trl", "--reward_weights 1", "1 values, for 2 rewards"),
        ("trl", "--reward_funcs mine", "Name yours as file.py:function"),
        ("trl", "--config absent.yaml", "--config: cannot read"),
        ("align-anything", "--module align_anything.trainers.text_to_text.dpo", "--module must be"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(system, more, message):
    assert message in run_init(system, more, status=2)
    assert list(Path().iterdir()) == []


def test_nothing_is_overwritten_and_arguments_are_needed():
    Path("mine.yaml").write_text("mine")
    assert "File exists" in run_init("trl", status=2)
    assert Path("mine.yaml").read_text() == "mine"
    assert "after `--`" in run_init("trl", out="other.yaml", base=False, status=2)
    assert "Name one recipe" in CliRunner().invoke(main, ["init", "--", "--hub_token", SECRET]).output


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_systems_page_is_current_and_its_table_names_no_flag_twice(system):
    script, table = runpy.run_path(str(REPOSITORY / "scripts/flag_pages.py")), SYSTEMS[system]
    page = script["page_of"](table).read_text()
    assert page == script["render"](table), "run scripts/flag_pages.py"
    flags = [flag for row in table.rows for flag in row.flags]
    assert [flag for flag in flags if flags.count(flag) > 1 or f"`{table.spelled(flag)}`" not in page] == []
    [example] = [line for line in commands(blocks(script["page_of"](table))[0][2]) if " -- " in line]
    assert "Unsupported" not in run_init(system, example.partition(" -- ")[2], base=False)
    assert system in next(option for option in init.params if option.name == "system").type.choices
