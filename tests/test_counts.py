import numpy as np
import pytest
import torch
from helpers import (
    EXPERTS,
    OPTION_VARIANTS,
    VARIANTS,
    new_train_state,
    random_tokens,
    tiny_job,
    tiny_model,
    tiny_shape,
    uneven_batch,
)
from torch.utils.flop_counter import FlopCounterMode

from forerun.arch import flops_per_token, parameter_specs, params_active, state_bytes, training_flops

# By hand, for TINY: width 32, 4 heads and 2 KV heads of 8, FFN 48, vocabulary 300, 2 layers.
ATTENTION_MATRICES = 2 * 32 * 32 + 2 * 32 * 16
HEAD = 300 * 32
PER_PAIR = 12 * 4 * 8


@pytest.mark.parametrize("variant", VARIANTS | OPTION_VARIANTS)
def test_the_list_of_weights_is_the_built_model(variant):
    model = tiny_model(**(VARIANTS | OPTION_VARIANTS)[variant])
    built = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    assert {weight.name: weight.size for weight in parameter_specs(model.shape)} == built


@pytest.mark.parametrize("tied", [False, True])
def test_dense_flops_by_hand_with_the_head_counted_once(tied):
    matrices = 2 * (ATTENTION_MATRICES + 3 * 32 * 48) + HEAD
    assert flops_per_token(tiny_shape(tied=tied), 10) == 6 * matrices + 2 * PER_PAIR * 55 / 10


def test_windowed_layers_are_not_charged_for_keys_that_they_never_see():
    saved_pairs = 55 - (1 + 2 + 3 + 7 * 4)
    windowed = flops_per_token(tiny_shape(window=4, global_every=2), 10)
    assert flops_per_token(tiny_shape(), 10) - windowed == pytest.approx(PER_PAIR * saved_pairs / 10)


def test_moe_flops_by_hand():
    shape = tiny_shape(moe=EXPERTS | {"shared_hidden": 32, "dense_layers": 1})
    matrices = 2 * ATTENTION_MATRICES + 3 * 32 * 48 + (4 * 32 + 2 * 3 * 32 * 16 + 3 * 32 * 32) + HEAD
    assert flops_per_token(shape, 1) == 6 * matrices + 2 * PER_PAIR


def test_document_masks_leave_fewer_pairs():
    whole, split = (training_flops(tiny_shape(), np.array(positions)) for positions in ([0, 1, 2, 3], [0, 1, 0, 1]))
    assert whole - split == 2 * PER_PAIR * (10 - 6)


@pytest.mark.parametrize("variant", ["llama", "qwen3", "qwen3_moe", "dots1"])
def test_the_matmul_part_agrees_with_a_flop_counter(variant, monkeypatch):
    monkeypatch.setattr("forerun.model.kernels.expert_loop.ONEDNN_IS_FASTER", False)
    model = tiny_model(**VARIANTS[variant])
    in_place = {torch.ops.aten.addmm_: lambda total, left, right, **_: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        model(random_tokens(2, 16)).value.sum().backward()
    counted = counter.get_flop_counts()["Global"]
    assert counted[torch.ops.aten.mm] + counted[torch.ops.aten.addmm_] == 6 * params_active(model.shape, True) * 32


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_state_bytes_are_those_of_the_built_model(optimizer):
    job = tiny_job(VARIANTS["dots1"], optimizer=optimizer)
    train_state = new_train_state(job)
    train_state.stepper.forward_backward(uneven_batch(job))
    moments = sum(part.tensor.nbytes for name, part in train_state.updater.parts().items() if name != "updates")
    weights = sum(param.value.nbytes + param.grad.nbytes for param in train_state.model.params)
    assert state_bytes(job.shape, optimizer) == train_state.updater.state_bytes() == moments + weights
