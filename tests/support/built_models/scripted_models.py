"""Tokenizers with chosen special tokens, and models that recite fixed replies, so that grades are known beforehand."""

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from filterloop.engines.protocol import Completion
from filterloop.records.rollouts import GroupRequest, Sampling
from filterloop.rollouts.source import SampleSource

_TURNS = "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
_TOOLS = "{% if tools %}TOOLS: {{ tools | tojson }}\n{% endif %}"
PLAIN = _TURNS + _TOOLS + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
OPENS = _TURNS + "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
TAGS = ["<think>", "</think>", "<answer>", "</answer>"]
CHATML = ["<|im_start|>", "<|im_end|>"]
_REPLIES = [
    (OPENS, "a", "Six sevens.</think><answer>42</answer><|im_end|>"),
    (OPENS, "b", "Maybe \\boxed{42}? No." + " Hmm." * 16),
    (PLAIN, "c", "<think>Six sevens.</think><answer>42</answer><|im_end|>"),
    (PLAIN, "d", "<think>Maybe \\boxed{42}? No.</think><answer>41</answer><|im_end|>"),
    (PLAIN, "e", "It is 42.<|im_end|>\n<|im_start|>user\n2+3?<|im_end|>\n<|im_start|>assistant\n5<|endoftext|>"),
]


def byte_tokenizer(template, special=(*CHATML, *TAGS), ordinary=(), eos="<|endoftext|>"):
    """It adds a BOS. As in a base model, its EOS is by default not what ends a turn."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: place for place, letter in enumerate(letters)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens(["<s>", "<|endoftext|>", *special])
    inner.add_tokens([AddedToken(token, special=False, normalized=False) for token in ordinary])
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token=eos, chat_template=template)


def build_scripted_models(folder):
    """The same weights under three tokenizers: opens-think, special-tags and base-eos."""
    tokenizers = {
        "opens-think": byte_tokenizer(OPENS, CHATML, TAGS, "<|im_end|>"),
        "special-tags": byte_tokenizer(PLAIN, eos="<|im_end|>"),
        "base-eos": byte_tokenizer(PLAIN, CHATML, TAGS),
    }
    model = _reciting_model(tokenizers["base-eos"])
    for name, tokenizer in tokenizers.items():
        model.config.eos_token_id = tokenizer.eos_token_id
        model.generation_config = GenerationConfig(eos_token_id=tokenizer.eos_token_id)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


def _reciting_model(tokenizer):
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), bos_token_id=256, **shape))
    pairs = []
    for template, question, reply in _REPLIES:
        asked = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(asked, chat_template=template, tokenize=False, add_generation_prompt=True)
        pairs.append([tokenizer.encode(part, add_special_tokens=False) for part in (text, reply)])
    pad = torch.nn.utils.rnn.pad_sequence
    tokens = pad([torch.tensor(prompt + reply) for prompt, reply in pairs], True)
    labels = pad([torch.tensor([-100] * len(prompt) + reply) for prompt, reply in pairs], True, -100)
    optimizer, wanted = torch.optim.AdamW(model.parameters(), lr=5e-3), labels[:, 1:]
    for _ in range(600):
        output = model(input_ids=tokens, labels=labels)
        chances = output.logits[:, :-1].softmax(-1).gather(-1, wanted.clamp(min=0)[..., None])
        if chances[wanted >= 0].min() > 0.6:
            return model
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    raise AssertionError("The model has not learnt its replies.")


class Reciter:
    """An engine that says a text, token by token, until the codec ends it."""

    def __init__(self, codec, text):
        tokens = codec.tokenizer.encode(text, add_special_tokens=False)
        self._said = next((tokens[:n] for n in range(1, len(tokens)) if codec.has_ended(tokens[:n])), tokens)

    def generate(self, requests):
        return ((request.id, [Completion(self._said)]) for request in requests)


def recited(codec, grader, sample, text):
    """The group of one rollout, in which the model says this text."""
    greedy = Sampling(temperature=0, top_p=1, top_k=0, max_tokens=999)
    request = GroupRequest(sample=sample, split="test", rollouts=1, sampling=greedy, seed=0)
    [group] = SampleSource(Reciter(codec, text), codec, grader, "digest").begin([request])
    return group
