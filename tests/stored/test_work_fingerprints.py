"""A stored calibration still recognizes the work that it measured. The fingerprints are those of commit 5b92cc0."""

from types import SimpleNamespace

import pytest

from forerun.arch.presets import expand_model
from forerun.job.layout import Layout
from forerun.job.lora_spec import LoraSpec
from forerun.job.schema import ModelSpec
from forerun.job.shape import complete_shape
from forerun.plan.basis import work_fingerprint


@pytest.mark.parametrize(
    ("like", "lora", "stored"),
    [
        ("llama-3.1-8b", None, "6e480d9aee141904"),
        ("qwen3-30b-a3b", None, "5e4e2c26cb50a1fa"),
        ("gemma-3-4b", LoraSpec(token_ids=()), "6b3259246495d14c"),
        ("phi-4-mini", None, "f73f3b572f953cda"),
    ],
)
def test_new_keys_of_a_shape_leave_its_fingerprint_alone(like, lora, stored):
    shape = complete_shape(expand_model(ModelSpec(like=like, context=2048))).model_copy(update={"lora": lora})
    workload = SimpleNamespace(shape=shape, teacher=None, seq_len=2048, precision="bf16")
    assert work_fingerprint(workload, Layout(), 2) == stored
