"""Feed-forward layers in slices of tokens, and pointwise results that the compiler recomputes."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from helpers import (
    EXPERTS,
    GEMMA,
    OLMO,
    PHI,
    gradients,
    new_train_state,
    random_tokens,
    tiny_job,
    tiny_model,
    uneven_batch,
)
from torch.utils.flop_counter import FlopCounterMode
from worlds import odd_job, on_ranks, trace

from forerun.job.layout import Layout
from forerun.parallel.recompute import apply_recompute

# Four slices of 18 tokens. The last micro-batch has 2 x 24 tokens, so its last slice is shorter.
SLICE_VALUES = 19 * 48
MODELS = {"llama": {}, "gemma": GEMMA, "olmo": OLMO, "experts": {"moe": EXPERTS | {"dense_layers": 1}}}


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr("forerun.arch.activations.MAX_SLICE_VALUES", SLICE_VALUES)


def one_step(model, layout, lora=None):
    """The loss, the gradients, and the tokens of each call of the first feed-forward layer."""
    job = tiny_job(model, layout, lora, micro_batch=3)
    train_state = new_train_state(job)
    with torch.no_grad():
        for name, part in train_state.model.parts().items():
            if name.endswith("lora_B"):
                part.tensor.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
    train_state.model.weights_changed()
    calls = []
    mlp = train_state.model.stages[0].layers["0"].mlp
    mlp.register_forward_pre_hook(lambda _, arguments: calls.append(arguments[0][..., 0].numel()))
    sums = train_state.stepper.forward_backward(uneven_batch(job))
    return sums.metrics["loss"], gradients(train_state), calls


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("lora", [None, {"rank": 4, "quantize": "nf4"}], ids=["full", "qlora"])
@pytest.mark.parametrize(
    "layout", [{"recompute": "selective"}, {"recompute": "full"}, {"recompute": "full", "offload": "all"}], ids=str
)
def test_slices_give_the_unsliced_result_and_compute_each_token_twice(small_slices, model, lora, layout):
    expected_loss, expected_gradients, _ = one_step(MODELS[model], {}, lora)
    loss, found_gradients, calls = one_step(MODELS[model], layout, lora)
    torch.testing.assert_close(loss, expected_loss)
    torch.testing.assert_close(found_gradients, expected_gradients, atol=1e-6, rtol=1e-4)
    assert max(calls) == 18
    assert sum(calls) == 2 * 8 * 24


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_the_input_of_the_slices_lives_no_longer_than_it_is_needed(small_slices, recompute):
    model = tiny_model()
    apply_recompute(model, Layout(recompute=recompute), 3 * 24, None)
    storages = []
    norm = model.layers["0"].post_attention_layernorm
    norm.register_forward_pre_hook(lambda _, arguments: storages.append(weakref.ref(arguments[0].untyped_storage())))
    gc.disable()
    try:
        loss = model(random_tokens(3, 24)).value.sum()
        assert (storages[0]() is not None) == (recompute == "selective")
        loss.backward()
        assert [storage() for storage in storages] == [None] * 8
    finally:
        gc.enable()


@pytest.mark.parametrize("options", [{}, GEMMA, OLMO, {"rope_fraction": 0.5} | PHI])
@torch.no_grad()
def test_norms_and_rope_in_slices_score_the_same_bits(monkeypatch, options):
    model = tiny_model(**options)
    expected = model(random_tokens(3, 24)).value
    monkeypatch.setattr("forerun.model.kernels.pointwise.MAX_VALUES_AT_ONCE", 500)
    assert model(random_tokens(3, 24)).value.equal(expected)


def trace_in_slices(job, rank):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("forerun.arch.activations.MAX_SLICE_VALUES", 400)
        return trace(job, rank)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"dp": 2, "tp": 2, "sharding": "full", "recompute": "full"},
        {"pp": 2, "cp": 2, "recompute": "selective", "offload": "all"},
    ],
    ids=str,
)
def test_slices_on_several_ranks_equal_one_unsliced_process(layout):
    expected = trace(odd_job("dense"))
    for found in on_ranks(trace_in_slices, odd_job("dense", layout)):
        np.testing.assert_allclose(found["steps"], expected["steps"], atol=1e-4, rtol=0)
        assert found["validation"] == pytest.approx(expected["validation"], abs=1e-4)


def compiled_pass(monkeypatch, recomputes):
    """The bytes that a compiled model saves, its matrix FLOPs and its gradients."""
    monkeypatch.setattr("forerun.parallel.recompute.recomputes_pointwise", lambda _: recomputes)
    torch.compiler.reset()
    model = tiny_model(layers=1, qk_norm=False)
    apply_recompute(model, Layout(), 3 * 24, partial(torch.compile, backend="aot_eager", dynamic=False))
    saved_bytes = {}

    def pack(tensor):
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = model(random_tokens(3, 24)).value.square().sum()
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    return sum(saved_bytes.values()), counter.get_total_flops(), [weight.grad for weight in model.parameters()]


@pytest.mark.slow
def test_compiled_blocks_recompute_both_norms_and_the_swiglu_product_but_no_matrix_product(monkeypatch):
    plain_bytes, plain_flops, expected = compiled_pass(monkeypatch, recomputes=False)
    saved_bytes, flops, found = compiled_pass(monkeypatch, recomputes=True)
    assert plain_bytes - saved_bytes >= 3 * 24 * 4 * (2 * 32 + 48)
    assert flops == plain_flops > 0
    torch.testing.assert_close(found, expected)
