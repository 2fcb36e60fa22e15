"""The `align` block, and which prompts each stage is given."""

import pytest

from common import write_jsonl
from filterloop.config.align_defaults import require_its_command, sft_data, trains_reward_model, with_trained_model
from filterloop.config.loading import load_config, save_config
from filterloop.config.task import model_prompt
from filterloop.data.preferences.readers import HELD_OUT
from filterloop.errors import BadInput
from filterloop.records.samples import read_samples
from fitting import align_config, take_in
from media_files import SMALL_FRAMES, blotches, png


def pair(number, **changes):
    return {"prompt": f"Question {number}?", "chosen": "Yes.", "rejected": "No."} | changes


def prompts(splits, split):
    return [sample.messages[0]["content"].strip() for sample in read_samples(splits.file(split))]


def reasons(splits):
    return [(row.row, row.reason) for row in splits.report.set_aside]


def test_a_model_and_preferences_are_a_whole_config(tmp_path):
    (tmp_path / "mine.yaml").write_text("model: some/model\nalign: {preferences: pairs.jsonl}")
    config = load_config(str(tmp_path / "mine.yaml"))
    assert (config.data.train, config.train.algorithm) == ([str(tmp_path / "pairs.jsonl")], "ppo")
    assert trains_reward_model(config)
    assert config.train.carry.reference
    assert not load_config(str(tmp_path / "mine.yaml"), ["train.carry.reference=false"]).train.carry.reference
    save_config(config, saved := tmp_path / "saved.yaml")
    assert load_config(str(saved)) == config
    other = load_config(str(saved), ["align.preferences=/other.jsonl", "align.sft.lora={}", "train.algorithm=grpo"])
    assert (other.data.train, other.data.test, other.train.algorithm) == (["/other.jsonl"], ["/other.jsonl"], "grpo")
    assert other.align.sft.lora.rank == 16


def test_a_reward_model_that_was_trained_on_plain_text_gets_that_whatever_other_options_it_has(tmp_path):
    part = "{model: 'align:trained', options: {prompt: {max_tokens: 9}, scale: 2}}"
    config = with_trained_model(align_config("prompt.chat=false", f"reward={part}"), tmp_path)
    shown = model_prompt(config.reward[0], config.prompt)
    assert (shown.chat, shown.max_tokens, config.reward[0].options["scale"]) == (False, 9, 2)


@pytest.mark.parametrize(
    ("recipe", "setting", "aligns", "said"),
    [
        ("smoke", "seed=1", True, "Give align.preferences"),
        ("demo-align", "seed=1", False, "is for `filterloop align`"),
        ("smoke", "reward={model: 'align:trained'}", False, "give align.preferences to train a reward model on"),
        ("demo-align", "align.preferences=null", True, "used:\n  align: give align.preferences[^\n]*$"),
        ("demo-align", "align.sft.epoch=1", True, "align.sft.epoch: no such setting. Did you mean 'epochs'"),
        ("demo-align", "align.held_out=1.5", True, "align.held_out: .*share between 0 and 1"),
        ("demo-align", "align.sft={data: a.json, replies: both}", True, "unset one of them"),
    ],
)
def test_what_cannot_run_is_refused(recipe, setting, aligns, said):
    with pytest.raises(BadInput, match=said):
        require_its_command(load_config(recipe, [setting]), aligns=aligns)


def test_pairs_that_cannot_be_trained_on_are_set_aside(tmp_path, tiny_model):
    rows = [pair(1, rejected=" Yes."), pair(2, chosen=""), pair(3, rejected="No. " * 99), *map(pair, range(4, 9))]
    config = align_config(
        f"align={{preferences: {write_jsonl(tmp_path / 'a.jsonl', rows)}, max_tokens: 60, held_out: 1}}"
    )
    pairs = take_in(tmp_path, tiny_model, config, "pairs")
    assert reasons(pairs) == [
        (1, "its replies are equal"),
        (2, "its chosen reply is empty"),
        (3, "its prompt and reply are longer than 60 tokens (align.max_tokens)"),
    ]
    assert (pairs.report.train, pairs.report.test) == (4, 1)
    samples = take_in(tmp_path, tiny_model, config, pairs=pairs)
    assert (prompts(samples, "train"), reasons(samples)) == (prompts(pairs, "train"), [])
    write_jsonl(tmp_path / "a.jsonl", rows[:3])
    with pytest.raises(BadInput, match=r"^align\.preferences has no usable rows"):
        take_in(tmp_path, tiny_model, config, "pairs")


@pytest.mark.parametrize("held_out", ["0.3", "generated:word-lists:9"])
def test_the_loop_gets_each_prompt_once_and_in_one_split(tmp_path, tiny_model, held_out):
    config = align_config(
        f"align={{preferences: 'generated:word-lists:400', held_out: '{held_out}', evaluated_prompts: 4}}"
    )
    pairs = take_in(tmp_path, tiny_model, config, "pairs")
    samples = take_in(tmp_path, tiny_model, config, pairs=pairs)
    train, validation, test = (prompts(samples, split) for split in ("train", "validation", "test"))
    assert train == list(dict.fromkeys(prompts(pairs, "train")))
    assert len(train) < pairs.report.train
    assert len({*validation, *test}) == 8
    assert {*validation, *test} <= set(prompts(pairs, "test")) - set(train)


def test_a_share_of_the_pairs_is_held_out_with_every_spelling_of_its_prompts(tmp_path, tiny_model):
    rows = [pair(number, prompt=" " * spaces + f"Question {number}?") for number in range(8) for spaces in range(3)]
    config = align_config(f"align={{preferences: {write_jsonl(tmp_path / 'a.jsonl', rows)}, held_out: 0.5}}")
    pairs = take_in(tmp_path, tiny_model, config, "pairs")
    assert (pairs.report.train, pairs.report.test) == (12, 12)
    assert not set(prompts(pairs, "train")) & set(prompts(pairs, "test"))


def test_a_held_out_prompt_is_refused_in_every_file_that_is_trained_on(tmp_path, tiny_model):
    everything = write_jsonl(tmp_path / "all.jsonl", [pair(1), pair(2), pair(3)])
    held_out = write_jsonl(tmp_path / "held.jsonl", [pair(2, prompt=[{"role": "user", "content": " Question 2?\n"}])])
    others = write_jsonl(tmp_path / "more.jsonl", [{"prompt": f"Question {n}?", "response": "So."} for n in (1, 2, 3)])
    files = f"align={{preferences: {everything}, held_out: {held_out}, sft: {{data: {others}}}}}"
    config = align_config(files, f"data.train={others}")
    pairs = take_in(tmp_path, tiny_model, config, "pairs")
    examples = take_in(tmp_path, tiny_model, config.model_copy(update={"data": sft_data(config)}), "examples", pairs)
    for splits in (pairs, examples, take_in(tmp_path, tiny_model, config, pairs=pairs)):
        assert (prompts(splits, "train"), reasons(splits)) == (["Question 1?", "Question 3?"], [(2, HELD_OUT)])


def test_a_held_out_picture_is_known_under_another_name(tmp_path, vision_model):
    for name, seed in (("a", 0), ("b", 1), ("copy", 1)):
        (tmp_path / f"{name}.png").write_bytes(png(blotches(seed)[0]))
    train = write_jsonl(tmp_path / "train.jsonl", [pair(1, image="a.png"), pair(1, image="b.png")])
    held_out = write_jsonl(tmp_path / "held.jsonl", [pair(1, image="copy.png")])
    model = vision_model("qwen2_vl")
    config = align_config(f"align={{preferences: {train}, held_out: {held_out}}}", SMALL_FRAMES)
    pairs = take_in(tmp_path, model, config, "pairs")
    assert reasons(pairs) == [(2, HELD_OUT)]
    samples = take_in(tmp_path, model, config, pairs=pairs)
    shown = {split: read_samples(samples.file(split))[0].media[0].location for split in ("train", "validation")}
    assert shown == {"train": "a.png", "validation": "copy.png"}
