"""LoRA under every layout, against one plain process."""

import pytest
from worlds import assert_equals_one_process

from forerun.job.lora_spec import LoraSpec

CASES = [
    ("tied", None, {"dp": 2, "sharding": "none", "offload": "all"}),
    ("dense", "nf4", {"dp": 3, "sharding": "full", "recompute": "full"}),
    ("tied", "int8", {"tp": 2, "dp": 2, "sharding": "zero1"}),
    ("tied", "nf4", {"pp": 2, "dp": 2, "sharding": "zero2", "recompute": "selective"}),
    ("dense", None, {"cp": 2, "pp": 2, "schedule": "interleaved"}),
    ("moe", "nf4", {"dp": 2, "ep": 2, "tp": 2}),
    ("shared", "int8", {"dp": 4, "ep": 2, "sharding": "full", "offload": "optimizer"}),
    ("shared", None, {"dp": 4, "sharding": "hybrid"}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "quantize", "layout"), CASES, ids=lambda value: str(value).replace(" ", ""))
def test_layout(model, quantize, layout):
    assert_equals_one_process(model, layout, optimizer="adamw", lora=LoraSpec(rank=4, quantize=quantize))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "token_ids", "layout"),
    [
        ("dense", (0, 64, 65, 130), {"tp": 2, "dp": 2, "sharding": "full", "offload": "optimizer"}),
        ("tied", (0, 1, 2), {"tp": 2, "pp": 2}),
        ("tied", (0, 64, 130), {"cp": 2, "dp": 2, "sharding": "zero1"}),
        ("dense", (0, 64, 130), {"pp": 2, "dp": 2, "sharding": "zero2"}),
    ],
    ids=lambda value: str(value).replace(" ", ""),
)
def test_trained_token_rows(model, token_ids, layout):
    assert_equals_one_process(model, layout, optimizer="adamw", lora=LoraSpec(rank=4, token_ids=token_ids))
