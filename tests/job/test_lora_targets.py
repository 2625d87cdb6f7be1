"""Which modules `lora.targets` selects, in every kind of layer."""

import pytest
from helpers import EXPERTS, tiny_shape

from forerun import workflow
from forerun.arch.layers import layer_kinds
from forerun.arch.lora_targets import adapted_modules, check_lora_targets
from forerun.arch.parameters import block_parameters, parameter_specs
from forerun.arch.presets import expand_model, presets
from forerun.core.errors import InputError
from forerun.job.load import validate_job
from forerun.job.lora_spec import PROJECTIONS, LoraSpec
from forerun.job.schema import ModelSpec
from forerun.job.shape import complete_shape

HYBRID = {"mixers": ["delta_net", "attention"], "moe": EXPERTS | {"shared_hidden": 16}}
LATENT = {"mixers": ["latent_attention"], "head_dim": 192, "kv_heads": 4, "qk_norm": False}


def with_targets(model, targets):
    return tiny_shape(**model).model_copy(update={"lora": LoraSpec(targets=targets)})


@pytest.mark.parametrize("preset", presets())
def test_the_default_reaches_every_projection_of_every_mixer_and_feed_forward_part(preset):
    shape = complete_shape(expand_model(ModelSpec(like=preset, context=4096))).model_copy(update={"lora": LoraSpec()})
    check_lora_targets(shape)
    for layer, _ in layer_kinds(shape):
        adapted = {spec.module for spec in block_parameters(layer, shape.lora) if spec.trainable}
        for part in layer.parts:
            matrices = {spec.module for spec in part.parameters() if spec.role in ("matrix", "experts")}
            assert matrices
            assert {f"{part.module_name}.{module}" for module in matrices} <= adapted


@pytest.mark.parametrize(
    ("model", "targets", "expected"),
    [
        (HYBRID, "in_proj_qkv,out_proj", {"linear_attn.in_proj_qkv", "linear_attn.out_proj"}),
        (HYBRID, "o_proj", {"linear_attn.out_proj", "self_attn.o_proj"}),
        (HYBRID, "self_attn.o_proj", {"self_attn.o_proj"}),
        (HYBRID, "mlp.experts.gate_up_proj", {"mlp.experts.gate_proj", "mlp.experts.up_proj"}),
        (HYBRID, "experts.down_proj", {"mlp.experts.down_proj"}),
        (HYBRID, "shared_expert.up_proj", {"mlp.shared_experts.up_proj"}),
        (LATENT, "q_a_proj,kv_b_proj", {"self_attn.q_a_proj", "self_attn.kv_b_proj"}),
        (LATENT, "q_proj,w2", {"self_attn.q_a_proj", "self_attn.q_b_proj", "mlp.down_proj"}),
    ],
)
def test_a_models_own_names_select_its_modules(model, targets, expected):
    shape = with_targets(model, targets)
    check_lora_targets(shape)
    assert {spec.module.split(".", 2)[2] for spec in parameter_specs(shape) if spec.trainable} == expected
    assert set(adapted_modules(shape)) == {module.rpartition(".")[2] for module in expected}


@pytest.mark.parametrize(
    ("model", "targets", "message"),
    [
        ({}, "all-linear,in_proj_qkv", "'in_proj_qkv' cannot .* no layer of this model .* Choose from q_proj, k_proj"),
        ({}, "proj", "'proj' cannot take an adapter"),
        ({"ungated_mlp": True}, "gate_proj,up_proj", "'gate_proj' cannot take an adapter"),
        ({"feed_forwards": ["none"]}, "mlp", "'gate_proj' cannot take an adapter"),
        (HYBRID, "in_proj_a", "not one of the large projections. Choose from in_proj_qkv, in_proj_z, out_proj"),
    ],
)
def test_a_name_that_selects_nothing_is_refused(model, targets, message):
    with pytest.raises(InputError, match=message):
        check_lora_targets(with_targets(model, targets))


def test_a_plan_checks_the_names_too():
    job = {"model": {"like": "llama-3.1-8b"}, "train": {"steps": 10}, "cluster": {"accelerator": "H100", "gpus": 1}}
    with pytest.raises(InputError, match="'q_a_proj' cannot take an adapter"):
        workflow.plan(job | {"lora": {"targets": ["q_a_proj"]}})


def test_a_regular_expression_is_refused():
    with pytest.raises(InputError, match="is not the name of a module"):
        validate_job({"lora": {"targets": r".*\.q_proj"}}, "the test")


def test_targets_are_stored_in_one_order():
    assert LoraSpec().targets == PROJECTIONS
    assert LoraSpec(targets=["out_proj", "w2", "in_proj_z", "v_proj"]).targets == (
        *("v_proj", "down_proj"),
        *("in_proj_z", "out_proj"),
    )
