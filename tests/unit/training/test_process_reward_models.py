"""Classifiers as process reward models, against transformers' own reading of the same tokens."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    BertConfig,
    BertTokenizer,
    BitsAndBytesConfig,
)

from common import config_with, infer, infer_job, timeline_samples
from filterloop.config.evaluation import ArmConfig, PrmConfig
from filterloop.data.preferences.reply_forms import step_row
from filterloop.data.prompts.replies import StepCodec
from filterloop.errors import BadInput
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.evaluation import StepLayout, Verifier
from filterloop.records.samples import Sample
from filterloop.rollouts.verifiers import load_verifier
from filterloop.runtime.reward_models import find_verifier, process_verifier

LAYOUT = StepLayout(separator=" ", marker=" ")
SAMPLE = Sample("id", "When does Ann read a book?")
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
REPLIES = ["Ann reads from", "", "14 to  3 then", "Ann reads from"]


def saved(model, folder, tiny_model):
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(folder)
    return folder


def verdicts(checkpoint, tmp_path, tiny_model, replies=REPLIES, sample=SAMPLE):
    return load_verifier(Verifier(checkpoint=checkpoint, steps=LAYOUT), infer_job(tmp_path, tiny_model))(
        sample, replies
    )


def by_definition(model, tiny_model, reply):
    """Each prefix alone, tokenized as TRL's training does."""
    encode, scores = AutoTokenizer.from_pretrained(tiny_model).encode, []
    tokens = encode(SAMPLE.prompt)
    for step in reply.split():
        tokens = tokens + encode(step) + encode(" ")
        logits = model.eval()(input_ids=torch.tensor([tokens])).logits[0].detach()
        logits = logits[-1] if logits.dim() == 2 else logits
        scores.append(float(logits.sigmoid()[0] if len(logits) == 1 else logits.softmax(0)[1]))
    return pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize("labels", [1, 2])
@pytest.mark.parametrize("backbone", ["decoder", "encoder", "adapter"])
@pytest.mark.parametrize("kind", [AutoModelForTokenClassification, AutoModelForSequenceClassification])
def test_a_step_is_scored_at_its_marker(kind, backbone, labels, tmp_path, tiny_model):
    torch.manual_seed(0)
    if backbone == "encoder":
        model = kind.from_config(BertConfig(vocab_size=512, num_labels=labels, initializer_range=0.5, **ENCODER))
    else:
        model = kind.from_pretrained(tiny_model, num_labels=labels)
    checkpoint = Checkpoint(model=tmp_path / "prm")
    if backbone == "adapter":
        task = "TOKEN_CLS" if kind is AutoModelForTokenClassification else "SEQ_CLS"
        model = get_peft_model(model, LoraConfig(task_type=task, init_lora_weights=False))
        checkpoint = Checkpoint(model=tiny_model, adapter=tmp_path / "prm")
    saved(model, tmp_path / "prm", tiny_model)
    found = verdicts(checkpoint, tmp_path, tiny_model)
    if (backbone, kind) == ("encoder", AutoModelForTokenClassification):  # it sees the later steps too
        assert [len(verdict.scores) for verdict in found] == [3, 0, 4, 3]
        assert found[2].scores[-1] == pytest.approx(by_definition(model, tiny_model, REPLIES[2]).expected[-1], abs=1e-5)
    else:
        assert [list(verdict.scores) for verdict in found] == [by_definition(model, tiny_model, one) for one in REPLIES]


@pytest.mark.parametrize("kind", [AutoModelForTokenClassification, AutoModelForSequenceClassification])
def test_only_a_sequence_classifier_gets_an_encoders_frame(kind, tmp_path, tiny_model):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "why", "so", ";"]
    BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(tmp_path / "prm")
    model = kind.from_config(BertConfig(vocab_size=8, initializer_range=0.5, **ENCODER)).eval()
    model.save_pretrained(tmp_path / "prm")
    verifier = Verifier(checkpoint=Checkpoint(model=tmp_path / "prm"), steps=StepLayout(separator=";", marker=";"))
    [found] = load_verifier(verifier, infer_job(tmp_path, tiny_model))(Sample("id", "why"), ["so"])
    read = "why so ;" if kind is AutoModelForTokenClassification else "[CLS] why [SEP] so ; [SEP]"
    logits = model(input_ids=torch.tensor([list(map(words.index, read.split()))])).logits.view(-1, 2)[-1]
    assert found.scores == pytest.approx([logits.softmax(0)[1].item()], abs=1e-5)


def test_a_separator_stays_a_token_of_its_own(tiny_model):
    codec = StepCodec(tiny_model, LAYOUT, config_with())
    [space] = codec.prompts.tokenizer.encode(" ")
    assert space not in codec.prompts.tokenizer.encode("Ann reads a book")
    tokens, ends = codec.steps(codec.split("Ann reads a book"))
    assert [tokens[end] for end in ends] == [space] * 4


def test_a_language_model_is_no_process_reward_model(tmp_path, tiny_model):
    with pytest.raises(BadInput, match="no classifier's head"):
        verdicts(Checkpoint(model=tiny_model), tmp_path, tiny_model)
    with pytest.raises(BadInput, match="holds a LlamaForCausalLM"):
        find_verifier(ArmConfig(strategy="best-of-n", prm=str(tiny_model)), config_with())


def test_a_long_dialogue_is_cut_and_a_long_reply_is_not(tmp_path, tiny_model):
    model = AutoModelForTokenClassification.from_pretrained(tiny_model, max_position_embeddings=16)
    checkpoint = Checkpoint(model=saved(model, tmp_path / "prm", tiny_model))
    short, long = verdicts(checkpoint, tmp_path, tiny_model, ["3 4", "3 " * 9], Sample("id", "Ann reads. " * 20))
    assert (len(short.scores), short.tokens) == (2, 16)
    assert "longer than" in long.error


def test_what_a_model_was_trained_with_is_not_guessed_or_overridden(tmp_path):
    with pytest.raises(BadInput, match=r"prm\.separator"):
        process_verifier(PrmConfig(), Checkpoint(model=tmp_path))
    StepLayout(separator="\n", marker="\n", chat=True).write_beside(tmp_path)
    assert process_verifier(PrmConfig(separator=";"), Checkpoint(model=tmp_path)).steps.marker == "\n"
    with pytest.raises(BadInput, match=r"prm\.chat: the model was trained with True"):
        process_verifier(PrmConfig(chat=False), Checkpoint(model=tmp_path))


@pytest.mark.parametrize(
    ("steps", "labels", "reason"),
    [
        (["a", "b"], [True], "differ in number"),
        (["a", " "], [True, True], "is empty"),
        (["a\nb"], [True], "holds the separator"),
        (["a"], [0.5], "neither true nor false"),
        ("a", [True], "no lists"),
    ],
)
def test_a_row_of_steps_is_set_aside_with_its_reason(steps, labels, reason):
    with pytest.raises(ValueError, match=reason):
        step_row({"prompt": "p", "completions": steps, "labels": labels}, {}, "\n")


def test_labels_are_read_as_people_write_them():
    row = step_row({"Question": "p", "Steps": '["a", "b", "c", "d"]', "Labels": '[true, 0, "+", "False"]'}, {}, "\n")
    assert (row["prompt"], row["completions"], row["labels"]) == ("p", [*"abcd"], [True, False, True, False])


def four_bit(kind, folder, head):
    pytest.importorskip("bitsandbytes")
    return kind.from_pretrained(
        folder, quantization_config=BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=[head])
    )


def test_a_quantized_process_reward_model_loads(tmp_path, tiny_model):
    whole = saved(AutoModelForTokenClassification.from_pretrained(tiny_model), tmp_path / "whole", tiny_model)
    model = four_bit(AutoModelForTokenClassification, whole, "score")
    [found] = verdicts(Checkpoint(model=saved(model, tmp_path / "prm", tiny_model)), tmp_path, tiny_model, REPLIES[:1])
    assert found.scores == pytest.approx(by_definition(model, tiny_model, REPLIES[0]).expected, abs=0.01)


def test_a_quantized_policy_keeps_its_adapter_apart(tmp_path, tiny_model, launcher):
    base = saved(model := four_bit(AutoModelForCausalLM, tiny_model, "lm_head"), tmp_path / "base", tiny_model)
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=2)).eval()
    model.save_pretrained(tmp_path / "adapter")
    rollouts = infer(tmp_path, base, launcher, checkpoint=Checkpoint(model=base, adapter=tmp_path / "adapter"))
    tokenizer = AutoTokenizer.from_pretrained(base)
    for sample, rollout in zip(timeline_samples(8), rollouts, strict=True):
        prompt = tokenizer.apply_chat_template(sample.messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert rollout["text"] == tokenizer.decode(tokens, skip_special_tokens=True)
