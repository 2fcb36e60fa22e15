import pytest
import torch

from filterloop.engines.protocol import Completion
from filterloop.engines.sharing import why_prompts_cannot_be_shared
from filterloop.kernels.torch_shared_prompt import PackedRow
from filterloop.training.logprobs import completion_logprobs, prepare_for_logprobs
from filterloop.training.micro_batches import Example, micro_batches
from random_models import random_model

CPU = torch.device("cpu")
GROUPS = [([3, 4, 5, 6, 7, 8], [[9, 10, 11], [12], [13, 14, 15, 16, 17]]), ([18], [[19, 20], [21]]), ([22, 23], [[24]])]


def by_definition(model, temperature):
    """One unpadded forward pass for each completion."""
    pieces = []
    for prompt, completions in GROUPS:
        for completion in completions:
            logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1] / temperature
            pieces.append(logits.log_softmax(-1)[range(len(completion)), completion])
    return torch.cat(pieces)


def with_gradient(model, logp):
    gradients = torch.autograd.grad((logp * torch.linspace(-1, 2, len(logp))).mean(), model.parameters())
    return logp, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_log_probabilities_and_gradients_match_the_definition(family, shared, checkpointing):
    model = random_model(family)
    expected = with_gradient(model, by_definition(model, temperature=0.7))
    prepare_for_logprobs(model, temperature=0.7)
    assert why_prompts_cannot_be_shared(model, 20, CPU) is None
    if checkpointing:
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
    found = with_gradient(model, completion_logprobs(model, GROUPS, CPU, shared=shared))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_the_prompt_goes_through_the_model_once():
    model, seen = random_model("llama"), []
    prepare_for_logprobs(model, 1)
    model.model.layers[0].register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0].shape[:2].numel()))
    completion_logprobs(model, [([1] * 50, [[2] * 3] * 8)], CPU, shared=True)
    assert seen == [49 + 8 * 3]


def test_changing_one_completion_moves_no_other():
    model = random_model("llama")
    prepare_for_logprobs(model, 1)
    changed = [(GROUPS[0][0], [[30, 31, 32], *GROUPS[0][1][1:]]), *GROUPS[1:]]
    before, after = (completion_logprobs(model, groups, CPU, shared=True) for groups in (GROUPS, changed))
    assert torch.equal(before[3:], after[3:])
    assert (before[:3] != after[:3]).all()


@pytest.mark.parametrize(("family", "reason"), [("mistral", "window is shorter"), ("lfm2", "would influence the next")])
def test_architectures_that_cannot_share_are_noticed_and_stay_right(family, reason):
    model = random_model(family)
    expected = by_definition(model, 1)
    prepare_for_logprobs(model, 1)
    assert reason in why_prompts_cannot_be_shared(model, 20, CPU)
    torch.testing.assert_close(completion_logprobs(model, GROUPS, CPU, shared=False), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("budget", [1, 10, 14, 1000])
def test_micro_batches_keep_to_their_budget_and_lose_nothing(budget):
    examples = [Example(prompt, Completion(tokens), 1, 1) for prompt, completions in GROUPS for tokens in completions]
    batches = micro_batches(examples, budget, shared=True)
    assert [example for batch in batches for example in batch.examples] == examples
    assert all(
        len(PackedRow(batch.token_groups(), CPU).tokens) <= budget or len(batch.examples) == 1 for batch in batches
    )
    assert (len(batches) == 1) == (budget == 1000)
