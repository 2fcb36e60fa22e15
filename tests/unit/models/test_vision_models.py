"""Each family's media path, against transformers' own processor and model."""

import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from built_models.vision_models import QWEN, VISION_FAMILIES
from common import USER_CODE, rows_of, run_worker
from devices import each_device
from filterloop.engines.protocol import Request
from filterloop.engines.transformers.engine import TransformersEngine
from filterloop.engines.transformers.sharing_probe import why_prompts_cannot_be_shared
from filterloop.errors import BadInput
from filterloop.launch.protocol import Resources
from filterloop.media.vision import video_metadata
from filterloop.models.dense_layers import use_dense_layers
from filterloop.models.logprobs import completion_logprobs, prepare_for_logprobs
from filterloop.models.towers import MediaInputs
from filterloop.records.checkpoints import TrainFolder, TrainReport
from filterloop.records.rollouts import Sampling
from filterloop.rollouts.groups import Trajectory
from filterloop.rollouts.micro_batches import Example, micro_batches
from media_files import Intake, blotches, png, write_video
from plain_logprobs import with_checkpointing, with_gradient

CPU = torch.device("cpu")
COMPLETIONS = [[30, 31, 32], [33]]
VARIED = f"reward={USER_CODE}/rewards.py:varied"
each_family = pytest.mark.parametrize("family", VISION_FAMILIES)


def stock_inputs(taken, index):
    """Return what the model's own processor makes of the same frames."""
    processor, sample, prompt = taken.codec.vision.processor, taken.samples[index], taken.prompts[index]
    parts = sample.messages[0]["content"]
    content = [{"type": "text", "text": parts}] if isinstance(parts, str) else parts
    text = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    media = {}
    for shown in prompt.media:
        pixels = taken.codec.vision._pixels(shown)
        if shown.medium.kind == "image":
            media.setdefault("images", []).append(pixels[0])
        else:
            metadata = [video_metadata(shown.medium, shown.view)]
            media |= {"videos": [[pixels]], "video_metadata": [metadata], "do_sample_frames": False}
            media |= {"videos_kwargs": {"do_resize": False}}
    return processor(text=text, return_tensors="pt", **media)


def comparable(taken, family):
    """SmolVLM2's processor cannot take an image beside a video."""
    kinds = [{medium.kind for medium in sample.media} for sample in taken.samples]
    return [index for index, found in enumerate(kinds) if family in QWEN or len(found) < 2]


def stock_logprobs(model, inputs, completion):
    longer = dict(inputs)
    for name, values in (("input_ids", completion), ("attention_mask", [1] * 9), ("mm_token_type_ids", [0] * 9)):
        if name in longer:
            longer[name] = torch.cat([inputs[name], torch.tensor([values[: len(completion)]])], dim=1)
    logits = model(**longer).logits[0, -len(completion) - 1 : -1]
    return logits.log_softmax(-1)[range(len(completion)), completion]


def with_adapter(model):
    """The adapter is the same each time, and covers the tower too."""
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(target_modules=["q_proj", "k_proj", "qkv"], init_lora_weights=False))


def our_logprobs(model, taken, indices, *, shared, completions=COMPLETIONS):
    prompts = [taken.prompts[index] for index in indices]
    examples = [Example(p.tokens, Trajectory(tokens), 1, 1, p.media) for p in prompts for tokens in completions]
    [batch] = micro_batches(examples, 10**6, shared=shared)
    media = MediaInputs(taken.codec.vision, batch.prompts(), CPU)
    return completion_logprobs(model, batch.token_groups(), CPU, shared=shared, media=media)


@each_family
def test_token_ids_are_those_of_the_models_own_processor(mixed_media, family):
    taken = mixed_media(family)
    assert len(taken.samples) == 6, taken.report.set_aside
    assert taken.prompts[0].tokens == taken.prompts[1].tokens
    for index in comparable(taken, family):
        assert taken.prompts[index].tokens == stock_inputs(taken, index)["input_ids"][0].tolist()


@each_family
@pytest.mark.parametrize("way", ["plain", "shared", "dense", "checkpointed", "dense checkpointed", "lora checkpointed"])
def test_log_probabilities_and_gradients_are_those_of_the_stock_model(mixed_media, family, way):
    taken = mixed_media(family)
    model, indices = AutoModelForImageTextToText.from_pretrained(taken.model), comparable(taken, family)
    model = with_adapter(model) if "lora" in way else model
    pieces = [stock_logprobs(model, stock_inputs(taken, i), tokens) for i in indices for tokens in COMPLETIONS]
    expected = with_gradient(model, torch.cat(pieces))
    assert (pieces[0] - pieces[2]).abs().max() > 1e-3, "the pictures matter"
    model = AutoModelForImageTextToText.from_pretrained(taken.model)
    prepare_for_logprobs(model, 1)
    model = with_adapter(model) if "lora" in way else model
    if "checkpointed" in way:
        with_checkpointing(model)
    if "dense" in way:
        use_dense_layers(model, taken.job.runtime, CPU)
        assert all("forward" in vars(layer) for layer in model.get_decoder().layers)
    assert why_prompts_cannot_be_shared(model, 500, CPU) is None
    found = with_gradient(model, our_logprobs(model, taken, indices, shared=way != "plain"))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@each_family
@pytest.mark.parametrize("way", ["shared", "dense"])
def test_changing_one_completion_moves_no_other(mixed_media, family, way):
    taken = mixed_media(family)
    model, indices = AutoModelForImageTextToText.from_pretrained(taken.model), range(len(taken.prompts))
    prepare_for_logprobs(model, 1)
    if way == "dense":
        use_dense_layers(model, taken.job.runtime, CPU)
    before, after = (
        our_logprobs(model, taken, indices, shared=True, completions=[first, [33, 34]]).view(len(indices), 5)
        for first in ([30, 31, 32], [40, 41, 42])
    )
    assert torch.equal(before[:, 3:], after[:, 3:])
    assert (before[:, :3] != after[:, :3]).all()


@each_family
@each_device
def test_greedy_decoding_of_a_mixed_batch_equals_that_of_transformers(mixed_media, family, device):
    taken = mixed_media(family)
    job = taken.job.model_copy(update={"runtime": taken.job.runtime.model_copy(update={"device": device.type})})
    greedy = Sampling(temperature=0, top_p=1, top_k=0, max_tokens=6)
    requests = [Request(index, p.tokens, [1, 2], greedy, p.media) for index, p in enumerate(taken.prompts)]
    engine = TransformersEngine(job, taken.codec)
    answers = dict(engine.generate(requests))
    assert engine.why_not_shared is None
    model = AutoModelForImageTextToText.from_pretrained(taken.model)
    for index in comparable(taken, family):
        ends = list(taken.codec.end_tokens)
        alone = model.generate(**stock_inputs(taken, index), do_sample=False, max_new_tokens=6, eos_token_id=ends)
        assert [done.token_ids for done in answers[index]] == [
            alone[0, len(taken.prompts[index].tokens) :].tolist()
        ] * 2


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_the_same_frames_at_another_rate_have_other_times_in_trainer_and_engine(vision_model, tmp_path, family):
    rows = [
        {"video": write_video(tmp_path / f"{rate}.mkv", blotches(0, 8), rate, codec="ffv1").name, "prompt": "When?"}
        for rate in (1, 2)
    ]
    taken = Intake(tmp_path, vision_model(family), [row | {"answer": [1, 2]} for row in rows])
    vision, (slow, fast) = taken.codec.vision, taken.prompts
    assert np.array_equal(vision._pixels(slow.media[0]), vision._pixels(fast.media[0]))
    if family == "qwen3_vl":
        texts = [taken.codec.tokenizer.decode(prompt.tokens, skip_special_tokens=True) for prompt in (slow, fast)]
        assert "<0.5 seconds><2.5 seconds><4.5 seconds><6.5 seconds>" in texts[0]
        assert "<0.2 seconds><1.2 seconds><2.2 seconds><3.2 seconds>" in texts[1]
    else:
        times = [vision.positions(p.tokens, p.media)[0, p.media[0].spans[0][1:-1]] for p in (slow, fast)]
        assert [np.unique(axis - axis[0]).tolist() for axis in times] == [[0, 4, 8, 12], [0, 2, 4, 6]]

    model = AutoModelForImageTextToText.from_pretrained(taken.model)
    prepare_for_logprobs(model, 1)
    engine, in_engine = TransformersEngine(taken.job, taken.codec, model), []
    model.register_forward_hook(lambda module, inputs, output: in_engine.append(getattr(output, "logits", None)))
    greedy = Sampling(temperature=0, top_p=1, top_k=0, max_tokens=1)
    requests = [Request(index, p.tokens, [0], greedy, p.media) for index, p in enumerate(taken.prompts)]
    answers = [done.token_ids for _, [done] in engine.generate(requests)]
    engine = in_engine[0].log_softmax(-1).amax(-1).T
    groups = [(prompt.tokens, [answer]) for prompt, answer in zip(taken.prompts, answers, strict=True)]
    trainer = completion_logprobs(model, groups, CPU, shared=True, media=MediaInputs(vision, taken.prompts, CPU))
    torch.testing.assert_close(trainer[:, None], engine, atol=1e-4, rtol=0)
    assert (engine[0] - engine[1]).abs().max() > 1e-3


@each_family
@pytest.mark.parametrize("way", ["all", "frozen", "lora"])
def test_training_moves_what_it_should_and_saves_a_whole_checkpoint(mixed_media, launcher, tmp_path, family, way):
    taken = mixed_media(family)
    settings = {"all": "{}", "frozen": "{freeze_vision: true, gradient_checkpointing: true}", "lora": "{lora: {}}"}
    job = taken.train_job(tmp_path, VARIED, "train={steps: 1, loss: {kl_weight: 0.1}}", f"train={settings[way]}")
    [step] = run_worker(job, tmp_path, launcher=launcher)
    output = TrainFolder(job.output)
    assert step["kl"] < 1e-6
    assert TrainReport.read(output.report_file).shared_prompt
    assert AutoProcessor.from_pretrained(output.weights(1)).image_processor
    after = load_file(next(output.weights(1).glob("*.safetensors")))
    before = load_file(taken.model / "model.safetensors")
    moved = [name for name, weight in after.items() if name not in before or not torch.equal(weight, before[name])]

    def part(name):
        if "merger" in name or "connector" in name:
            return "merger"
        return "tower" if "visual" in name or "vision_model" in name else "language"

    expected = {"all": {"tower", "merger", "language"}, "frozen": {"merger", "language"}, "lora": {"language"}}
    assert set(map(part, moved)) == expected[way]


def test_two_ranks_give_the_update_of_one_when_only_one_has_pictures(mixed_media, launcher, tmp_path):
    settings = "train={steps: 2, prompts_per_step: 2, order: pool, carry: {optimizer: true}, max_grad_norm: null}"
    found = []
    for count in (1, 2):
        (folder := tmp_path / str(count)).mkdir()
        job = mixed_media("qwen2_5_vl").train_job(folder, VARIED, settings)
        run_worker(job, folder, Resources(processes=count, threads=1), launcher)
        state = load_file(TrainFolder(job.output).optimizer(2))
        found.append(torch.cat([state[name].flatten() for name in sorted(state) if name.endswith("exp_avg")]))
    assert (found[0] - found[1]).norm() < 1e-3 * found[0].norm()


def test_a_completion_that_ends_in_a_media_token_can_be_trained_on(mixed_media, launcher, tmp_path):
    taken = mixed_media("qwen2_5_vl")
    job = taken.train_job(tmp_path, VARIED, "train={steps: 1, group_size: 32, max_completion_tokens: 16}")
    [step] = run_worker(job, tmp_path, launcher=launcher)
    assert step["grad_norm"] > 0
    assert taken.codec.vision.media_tokens < taken.codec.end_tokens
    # Of the three tokens that end a completion two stand for media, and this model draws at random.
    assert sum(row["finish_reason"] == "stop" for row in rows_of(TrainFolder(job.output).rollouts(1))) > 10


def test_a_checkpoint_without_its_processor_files_is_refused(vision_model, tmp_path):
    bare = shutil.copytree(vision_model("qwen2_5_vl"), tmp_path / "bare", ignore=shutil.ignore_patterns("*processor*"))
    with pytest.raises(BadInput, match=r"bare holds a vision-language model, but neither preprocessor_config\.json"):
        Intake(tmp_path, bare, [{"prompt": "x", "answer": [1, 2]}])


@each_family
def test_text_that_holds_the_models_own_media_token_is_set_aside(vision_model, tmp_path, family):
    token = "<image>" if family == "smolvlm" else "<|video_pad|>"
    (tmp_path / "a.png").write_bytes(png(blotches(0)[0]))
    rows = [{"prompt": "x", "image": "a.png"}, {"prompt": f"What does {token} mean?"}]
    [row] = Intake(tmp_path, vision_model(family), [row | {"answer": [1, 2]} for row in rows]).report.set_aside
    assert (row.row, row.reason) == (2, "its text holds one of the model's own tokens for an image or a video")
