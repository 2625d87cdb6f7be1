"""The initial induction circuit, read back with transformers."""

import pytest
import torch
import transformers

from forerun.job.schema import ModelSpec
from forerun.job.shape import complete_shape
from forerun.model.decoder import empty_decoder
from forerun.model.hf import export_weights
from forerun.model.initialization import initialize
from forerun.model.tensor_files import whole_parts

PASSAGE_TOKENS = 24


def initial_weights(seed=0, induction_init=True, **keys):
    shape = complete_shape(ModelSpec.model_validate({"vocab": 512, "context": 64, "layers": 2} | keys))
    model = empty_decoder(shape, torch.device("cpu"))
    initialize(shape, whole_parts(model), seed, induction_init)
    return shape, model.state_dict()


def read_repeated_passages(folder, shape, weights):
    export_weights(shape, lambda name, _: weights[name], folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    passages = torch.stack([torch.randperm(shape.vocab, generator=generator)[:PASSAGE_TOKENS] for _ in range(8)])
    tokens = passages.repeat(1, 2)
    with torch.no_grad():
        return tokens, model(tokens, output_attentions=True)


@pytest.mark.parametrize(
    "keys",
    [
        {"hidden": 96},
        {"hidden": 128, "heads": 2, "kv_heads": 1, "rope_theta": 1e6},
        {"hidden": 256, "layers": 4, "moe": {"experts": 4}},
        {"hidden": 1024, "ffn_hidden": 64},
    ],
)
def test_a_new_model_attends_to_the_previous_token_and_then_to_what_followed_the_current_one(tmp_path, keys):
    _, output = read_repeated_passages(tmp_path, *initial_weights(seed=keys["hidden"], **keys))
    positions = torch.arange(PASSAGE_TOKENS + 1, 2 * PASSAGE_TOKENS)
    first, second = (layer[:, 0, positions].mean(0).argmax(-1) for layer in output.attentions[:2])
    assert torch.equal(first, positions - 1)
    assert torch.equal(second, positions - PASSAGE_TOKENS + 1)


@pytest.mark.parametrize(("induction_init", "min_gain", "max_gain"), [(True, 0.5, 9), (False, -0.15, 0.15)])
def test_a_new_model_has_a_lower_loss_on_a_repeated_passage(tmp_path, induction_init, min_gain, max_gain):
    tokens, output = read_repeated_passages(tmp_path, *initial_weights(hidden=256, induction_init=induction_init))
    losses = torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, tokens[:, 1:], reduction="none")
    assert min_gain < losses[:, : PASSAGE_TOKENS - 1].mean() - losses[:, PASSAGE_TOKENS:].mean() < max_gain


@pytest.mark.parametrize(
    "keys", [{"tied": True}, {"qk_norm": False}, {"layers": 1}, {"mixers": ["short_convolution", "attention"]}]
)
def test_other_architectures_start_at_random(keys):
    _, with_option = initial_weights(hidden=64, **keys)
    _, without = initial_weights(hidden=64, induction_init=False, **keys)
    torch.testing.assert_close(with_option, without, rtol=0, atol=0)


@pytest.mark.parametrize("keys", [{"hidden": 2}, {"hidden": 4}, {"hidden": 16, "head_dim": 64}, {"rope_theta": 2.0}])
def test_an_odd_shape_gets_finite_weights(keys):
    _, weights = initial_weights(**{"hidden": 32} | keys)
    assert all(value.isfinite().all() for value in weights.values())
