"""Small reward models, with a tokenizer and a chat template that no policy here has."""

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from filterloop.models.tiny import train_tokenizer

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}<stop>{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}


def build_reward_model(folder, family="llama", padding_side="right", **changes):
    """transformers' own classifier."""
    tokenizer = train_tokenizer(["Judge each reply by its own merits."], ["<stop>", "<pad>"], TEMPLATE)
    tokenizer.pad_token, tokenizer.padding_side = "<pad>", padding_side
    special = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": 1}
    settings = _SHAPE | special | {"vocab_size": len(tokenizer), "max_position_embeddings": 1024} | changes
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, num_labels=1, initializer_range=0.3, **settings)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@torch.no_grad()
def stock_scores(folder, conversations):
    """As transformers alone gives them, one at a time."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder).eval()
    rows = (tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"] for messages in conversations)
    return [model(input_ids=row).logits.item() for row in rows]


def conversation(sample, reply):
    return [*sample.messages, {"role": "assistant", "content": reply}]
