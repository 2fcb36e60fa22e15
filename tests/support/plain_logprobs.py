"""Log-probabilities and gradients as they are defined, for faster paths to be held to."""

import torch

from filterloop.models.logprobs import checkpoint_layers

GROUPS = [([3, 4, 5, 6, 7, 8], [[9, 10, 11], [12], [13, 14, 15, 16, 17]]), ([18], [[19, 20], [21]]), ([22, 23], [[24]])]


def by_definition(model, temperature):
    """One unpadded forward pass for each completion."""
    pieces = []
    for prompt, completions in GROUPS:
        for completion in completions:
            tokens = torch.tensor([prompt + completion], device=model.device)
            logits = model(tokens).logits[0, len(prompt) - 1 : -1] / temperature
            pieces.append(logits.log_softmax(-1)[range(len(completion)), completion])
    return torch.cat(pieces)


def with_gradient(model, logp):
    loss = (logp * torch.linspace(-1, 2, len(logp), device=logp.device)).mean()
    gradients = torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])
    return logp, torch.cat([gradient.flatten() for gradient in gradients])


def with_checkpointing(model):
    """Dropout stays off."""
    checkpoint_layers(model)
    for module in model.modules():
        module.training = hasattr(module, "gradient_checkpointing")
