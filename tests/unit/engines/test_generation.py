import json
import shutil
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from built_models.random_models import FAMILIES, random_model
from common import config_with, infer_job, timeline_samples
from devices import each_device
from filterloop.data.prompts.codec import PromptCodec
from filterloop.engines.protocol import Completion, Request
from filterloop.engines.transformers import decoders
from filterloop.engines.transformers.engine import TransformersEngine
from filterloop.errors import StageFailed
from filterloop.kernels.attention.group_cache import GroupCache
from filterloop.kernels.rl.sampling import draw_tokens
from filterloop.records.chunks import ChunkQueue
from filterloop.records.rollouts import Sampling, plan_groups
from filterloop.rewards.grader import Grader
from filterloop.rollouts.shard import work_through
from filterloop.rollouts.source import SampleSource

HOT = Sampling(temperature=2, top_p=1, top_k=0, max_tokens=10)
GREEDY = HOT.model_copy(update={"temperature": 0})
ADVANCE = GroupCache.advance
PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [12], [13, 14, 15]]


def engine_for(model_folder, *overrides, model=None, dtype="float32"):
    runtime = {"device": model.device.type if model else "cpu", "dtype": dtype}
    job = infer_job(model_folder, model_folder, *overrides, runtime=runtime)
    codec = PromptCodec(model_folder, job.config.prompt, trust_remote_code=False)
    return TransformersEngine(job, codec, model), codec


def generate(engine, prompts, seeds, sampling):
    answers = dict(engine.generate(Request(index, prompt, seeds, sampling) for index, prompt in enumerate(prompts)))
    return [[completion.token_ids for completion in answers[index]] for index in range(len(prompts))]


@pytest.mark.parametrize(
    ("top_k", "top_p", "expected"),
    [(0, 1, [100, 400, 200, 300]), (2, 1, [0, 571, 0, 429]), (0, 0.75, [0, 444, 222, 333]), (0, 0.01, [0, 1000, 0, 0])],
)
@pytest.mark.parametrize("possible", [[0, 1, 2, 3], [3, 511, 512, 1700]], ids=["few", "among-many"])
def test_tokens_are_drawn_in_proportion(top_k, top_p, expected, possible):
    logits = torch.full((1000, possible[-1] + 1), -torch.inf)
    logits[:, possible] = 2 * torch.tensor([0.1, 0.4, 0.2, 0.3]).log()
    evenly = (torch.arange(1000, dtype=torch.float64) + 0.5) / 1000
    tokens, logp = draw_tokens(logits, evenly, temperature=2, top_k=top_k, top_p=top_p)
    counts = Counter(tokens.tolist())
    assert [counts[token] for token in possible] == pytest.approx(expected, abs=1)
    assert (logp.exp() * 1000).tolist() == pytest.approx([expected[possible.index(token)] for token in tokens], abs=1)


@each_device
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_decoding_of_a_ragged_batch_equals_that_of_transformers(tiny_model, family, device, monkeypatch, capsys):
    monkeypatch.setattr(decoders, "_FIRST_ROOM", 3)
    monkeypatch.setattr(decoders, "_TOKENS_IN_A_PREFILL", 5)
    model = random_model(family, device)
    engine, codec = engine_for(tiny_model, model=model)
    stock, ends = random_model(family), list(codec.end_tokens)
    for prompt, completions in zip(PROMPTS, generate(engine, PROMPTS, [1, 2], GREEDY), strict=True):
        alone = stock.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=10, eos_token_id=ends)
        assert completions == [alone[0, len(prompt) :].tolist()] * 2
    # Last, since the first batch's check would put the plain decoder in place of a faulty one.
    assert ("own copy of the prompt, because" in capsys.readouterr().out) == (
        family in ("mistral", "lfm2", "mamba", "llama4_text")
    )


@each_device
def test_the_first_batch_finds_what_the_probe_missed_and_decodes_it_plainly(tiny_model, device, capsys):
    """Its prompt is longer than the job has said, and than the window."""
    model = random_model("mistral", device, sliding_window=200)
    prompts = [PROMPTS[0], [3 + place * place % 60 for place in range(300)]]
    engine, _ = engine_for(tiny_model, model=model)
    assert engine.why_not_shared is None
    found = generate(engine, prompts, [1, 2], HOT)
    assert capsys.readouterr().out.count("own copy of the prompt, because on the first batch") == 1
    assert found == generate(engine_for(tiny_model, "train.share_prompt=false", model=model)[0], prompts, [1, 2], HOT)


@pytest.mark.parametrize(
    "fault",
    [
        lambda cache: None,
        lambda cache: (ADVANCE(cache), cache.own[0].copy_(cache.own[0].flip(1))),
        lambda cache: (ADVANCE(cache), cache.own[0].fill_(torch.nan)),
    ],
    ids=["forgetting", "swapping-rows", "nan"],
)
def test_the_first_batch_finds_a_fault_in_the_completions_own_keys(tiny_model, fault, monkeypatch):
    monkeypatch.setattr(GroupCache, "advance", fault)
    engine, _ = engine_for(tiny_model, model=random_model("llama"))
    generate(engine, PROMPTS, [1], HOT)
    assert "on the first batch" in engine.why_not_shared


def test_the_first_batch_is_checked_no_further_than_it_is_decoded(tiny_model):
    engine, _ = engine_for(tiny_model, model=random_model("gpt2", n_positions=8))
    assert len(generate(engine, PROMPTS, [1], HOT.model_copy(update={"max_tokens": 1}))) == 3
    assert engine.why_not_shared is None


def test_a_rollout_depends_on_its_seed_and_not_on_its_batch(tiny_model):
    together = generate(engine_for(tiny_model)[0], PROMPTS, [1, 2, 3], HOT)
    assert generate(engine_for(tiny_model, "infer.batch_size=2")[0], PROMPTS, [1, 2, 3], HOT) == together
    assert generate(engine_for(tiny_model)[0], PROMPTS[2:], [3], HOT) == [together[2][2:]]
    assert len({tuple(tokens) for tokens in together[0]}) == 3
    assert len({len(tokens) for group in together for tokens in group}) > 1


@each_device
def test_sampling_with_a_shared_prompt_equals_that_with_copies(tiny_model, device):
    model, long = AutoModelForCausalLM.from_pretrained(tiny_model).to(device), HOT.model_copy(update={"max_tokens": 40})
    engines = [engine_for(tiny_model, f"train.share_prompt={share}", model=model)[0] for share in ("true", "false")]
    shared, plain = (generate(engine, PROMPTS, range(16), long) for engine in engines)
    assert engines[0].why_not_shared is None
    assert shared == plain
    assert len({len(tokens) for group in shared for tokens in group}) > 8


def test_no_prompt_twice_no_padding_and_no_finished_row_goes_through_the_model(tiny_model):
    model, seen = AutoModelForCausalLM.from_pretrained(tiny_model), []
    engine, _ = engine_for(tiny_model, "infer.batch_size=4", model=model)
    generate(engine, PROMPTS, [1], HOT)  # the first batch also checks the shared path
    model.model.layers[0].register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0].shape[:2].numel()))
    for seeds in (range(2), range(9)):
        seen.clear()
        completions = [tokens for group in generate(engine, PROMPTS, seeds, HOT) for tokens in group]
        assert sum(seen) == sum(map(len, PROMPTS)) + sum(len(tokens) - 1 for tokens in completions)


def test_prompts_that_must_be_padded_are_batched_by_length(tiny_model):
    model, shapes = random_model("lfm2"), []
    engine, _ = engine_for(tiny_model, "infer.batch_size=2", model=model)
    model.model.layers[0].register_forward_pre_hook(lambda layer, inputs: shapes.append(inputs[0].shape[:2]))
    generate(engine, [[5] * 9, [5] * 2, [6] * 9, [6] * 2], [1], HOT.model_copy(update={"max_tokens": 1}))
    assert shapes == [(2, 2), (2, 9)]


@each_device
def test_sampling_in_bfloat16_follows_the_trained_weights_and_leaves_them_whole(tiny_model, device):
    model = AutoModelForCausalLM.from_pretrained(tiny_model).to(device)
    engine, codec = engine_for(tiny_model, model=model, dtype="bfloat16")
    prompts = [codec.encode(sample) for sample in timeline_samples(2)]
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    first = generate(engine, prompts, [1], GREEDY)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    model.model.norm.weight.data.neg_()
    assert generate(engine, prompts, [1], GREEDY) != first
    model.load_state_dict(before)
    assert generate(engine, prompts, [1], GREEDY) == first
    assert engine.why_not_shared is None


@each_device
def test_output_that_is_not_a_number_fails_the_stage(tiny_model, device):
    model = random_model("llama", device)
    model.model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(StageFailed, match="not a number"):
        generate(engine_for(tiny_model, model=model)[0], PROMPTS, [1], HOT)


def test_a_checkpoints_generation_config_changes_no_rollout(tiny_model, tmp_path):
    penalised = shutil.copytree(tiny_model, tmp_path / "model")
    settings = {"repetition_penalty": 50.0, "top_k": 2, "temperature": 0.1, "do_sample": True, "min_new_tokens": 9}
    (penalised / "generation_config.json").write_text(json.dumps(settings))
    engine, codec = engine_for(tiny_model)
    prompts = [codec.encode(sample) for sample in timeline_samples(3)]
    for sampling in (HOT, GREEDY):
        assert generate(engine_for(penalised)[0], prompts, [1, 2], sampling) == generate(
            engine, prompts, [1, 2], sampling
        )
    stock = AutoModelForCausalLM.from_pretrained(penalised).generate(
        torch.tensor(prompts[:1]), do_sample=False, max_new_tokens=10
    )
    assert stock[0, len(prompts[0]) :].tolist() != generate(engine, prompts[:1], [1], GREEDY)[0][0]


@pytest.fixture(scope="module")
def grader():
    config = config_with()
    with Grader(config.reward, config.grading) as started:
        yield started


def requests_for(count, rollouts=2):
    plan = config_with(f"score={{rollouts: {rollouts}, temperature: 1}}").score
    return list(plan_groups(timeline_samples(count), "train", plan, 8, (0,)))


@pytest.mark.parametrize(("stop", "ending"), [("[]", ""), ("[' to']", " to")])
def test_rollouts_record_how_they_ended(tiny_model, grader, stop, ending):
    [group] = SampleSource(*engine_for(tiny_model, f"prompt.stop={stop}"), grader, "digest").begin(requests_for(1))
    for rollout in group.rollouts:
        assert rollout.text.endswith(ending)
        assert (rollout.finish_reason, rollout.completion_tokens) == ("stop", 2 if ending else 4)


class Scripted:
    def __init__(self, script):
        self.generate = lambda requests: script([(r.id, [Completion([5])] * len(r.seeds)) for r in requests])


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (lambda answers: answers[1:], "returned nothing for 1 samples, such as train-0"),
        (lambda answers: [(0, answers[0][1][:1])], "returned 1 of 2 completions for sample train-0"),
        (lambda answers: [(0, [Completion([])] * 2)], "returned 0 of 2 completions"),
        (lambda answers: answers * 2, "answered request 0 twice"),
    ],
)
def test_an_engine_cannot_lose_or_repeat_a_rollout(tiny_model, grader, script, message):
    with pytest.raises(StageFailed, match=message):
        list(SampleSource(Scripted(script), engine_for(tiny_model)[1], grader, "digest").begin(requests_for(3)))


def test_an_engine_fed_across_chunks_may_answer_in_any_order(tiny_model, grader, tmp_path):
    queue = ChunkQueue(tmp_path)
    queue.open()
    chunks = queue.post(requests_for(7), chunk_size=3)
    work_through(queue.claims(0), SampleSource(Scripted(reversed), engine_for(tiny_model)[1], grader, "digest"), queue)
    assert [len(queue.read_result(name)) for name in chunks] == [6, 6, 2]
