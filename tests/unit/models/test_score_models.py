"""Score models: what loads, what is refused, and where the score is read."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoModelForSequenceClassification

from built_models.random_models import random_model
from built_models.vision_models import build_vision_model
from filterloop.engines.transformers.sharing_probe import why_prompts_cannot_be_shared
from filterloop.errors import BadInput
from filterloop.models.score_files import find_head
from filterloop.models.score_models import completion_scores, completion_values, load_score_model, with_new_head

CPU = torch.device("cpu")
GROUPS = [([5, 6, 7, 8], [[9, 10, 11], [12]]), ([13], [[14, 0, 15, 2]])]
ROWS = [prompt + completion for prompt, completions in GROUPS for completion in completions]

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def one_by_one(model):
    return torch.cat([model(input_ids=torch.tensor([row])).logits[0] for row in ROWS])


def classifier(folder, labels=1, **saving):
    config = random_model("llama").config
    config.num_labels = labels
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder, **saving)
    return model


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_what_is_saved_scores_alike_here_and_in_transformers(family, tmp_path):
    language_model = random_model(family, tie_word_embeddings=True)
    language_model.config.eos_token_id = language_model.config.pad_token_id = ROWS[-1][-1]
    model = with_new_head(language_model, seed=0)
    model.save_pretrained(tmp_path)
    stock, loading = AutoModelForSequenceClassification.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading.values())
    assert stock.config.architectures == [type(stock).__name__]
    torch.testing.assert_close(one_by_one(stock), one_by_one(model))
    loaded = load_score_model(tmp_path, "float32")
    assert why_prompts_cannot_be_shared(loaded, 16, CPU) is None
    for shared in (True, False):
        torch.testing.assert_close(completion_scores(loaded, GROUPS, CPU, shared=shared), one_by_one(stock))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_no_value_and_no_score(family, side):
    model = with_new_head(random_model(family), seed=0)
    tokens, mask = (
        torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_side=side)
        for rows in (ROWS, [[1] * len(row) for row in ROWS])
    )
    padded = model(input_ids=tokens, attention_mask=mask)
    alone = [model(input_ids=torch.tensor([row])).token_values[0] for row in ROWS]
    torch.testing.assert_close(padded.token_values[mask.bool()], torch.cat(alone))
    torch.testing.assert_close(padded.logits[:, 0], torch.stack([values[-1] for values in alone]))


@pytest.mark.parametrize("shared", [True, False])
def test_a_value_is_that_of_all_before_its_token(shared):
    model = with_new_head(random_model("llama"), seed=0)
    before = [prompt + own[:at] for prompt, completions in GROUPS for own in completions for at in range(len(own))]
    expected = torch.cat([model(input_ids=torch.tensor([row])).logits[0] for row in before])
    torch.testing.assert_close(completion_values(model, GROUPS, CPU, shared=shared), expected)


def test_a_classifier_in_shards_loads(tmp_path):
    stock = classifier(tmp_path, max_shard_size="20KB")
    torch.testing.assert_close(one_by_one(load_score_model(tmp_path, "float32")), one_by_one(stock))


def test_an_encoder_is_a_reward_but_no_critic(tmp_path):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = AutoConfig.for_model("bert", vocab_size=64, num_labels=1, initializer_range=0.3, **shape)
    stock = AutoModelForSequenceClassification.from_config(config).eval()
    stock.save_pretrained(tmp_path)
    scores = completion_scores(load_score_model(tmp_path, "float32"), GROUPS, CPU, shared=False)
    torch.testing.assert_close(scores, one_by_one(stock))
    with pytest.raises(BadInput, match="a value for each token"):
        find_head(tmp_path, for_critic=True)


@pytest.mark.parametrize("family", ["llama", "qwen2_vl"])
def test_align_anythings_layout_loads(family, tmp_path):
    """Its config is the language model's, and Qwen2-VL keeps its output layer and its old weight names."""
    if family == "llama":
        (language_model := random_model(family)).save_pretrained(tmp_path)
    else:
        language_model = AutoModelForImageTextToText.from_pretrained(build_vision_model(family, tmp_path))
    weights = load_file(tmp_path / "model.safetensors")
    weights = {name.replace("model.visual", "visual").replace(".language_model", ""): w for name, w in weights.items()}
    if family == "llama":
        del weights["lm_head.weight"]
    head = torch.randn(1, language_model.get_input_embeddings().embedding_dim)
    torch.save(weights | {"score_head.weight": head}, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    states = [language_model.base_model(input_ids=torch.tensor([row])).last_hidden_state[0, -1] for row in ROWS]
    model = load_score_model(tmp_path, "float32")
    torch.testing.assert_close(one_by_one(model), torch.stack(states) @ head[0])
    model.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(one_by_one(load_score_model(tmp_path / "again", "float32")), one_by_one(model))


def test_a_missing_head_is_refused_whatever_the_config_says(tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["LlamaForSequenceClassification"]}))
    with pytest.raises(BadInput, match="has no score head"):
        load_score_model(tmp_path, "float32")


def test_other_unfit_folders_are_refused(tmp_path):
    file = tmp_path / "model.safetensors"
    classifier(tmp_path, labels=2)
    with pytest.raises(BadInput, match="2 labels"):
        find_head(tmp_path)
    classifier(tmp_path)
    save_file({name: weight for name, weight in load_file(file).items() if name != "model.norm.weight"}, file)
    with pytest.raises(BadInput, match="lacks 1 of its model's weights"):
        load_score_model(tmp_path, "float32")
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(BadInput, match="Cannot read the weights"):
        find_head(tmp_path)
    file.unlink()
    with pytest.raises(BadInput, match="holds no weights"):
        find_head(tmp_path)
