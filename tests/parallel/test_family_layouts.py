"""The block options under the layouts that they interact with, against one plain process."""

import pytest
import worlds
from helpers import GEMMA, GEMMA_LOCAL, LINEAR_ROPE, LONGROPE, OLMO, PHI_MINI, YARN
from worlds import ODD, assert_equals_one_process

MODELS = {
    "gemma": ODD | GEMMA | GEMMA_LOCAL | {"tied": True, "query_pre_attn_scalar": 9, "rope_scaling": LINEAR_ROPE},
    "phi": ODD | PHI_MINI | {"hidden": 32, "head_dim": 8, "rope_scaling": LONGROPE | {"original_context": 16}},
    "olmo": ODD | OLMO,
    "smollm": ODD | {"qk_norm": False, "nope_layers": [1, 3], "rope_scaling": YARN},
}
CASES = [
    ("gemma", {"tp": 2, "pp": 2, "recompute": "selective"}),
    ("gemma", {"cp": 2, "sharding": "full"}),
    ("phi", {"cp": 2, "recompute": "full"}),
    ("olmo", {"tp": 2, "cp": 2, "sharding": "full", "recompute": "full"}),
    ("smollm", {"cp": 2, "pp": 2}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "layout"), CASES, ids=lambda value: str(value).replace(" ", ""))
def test_layout(model, layout, monkeypatch):
    monkeypatch.setitem(worlds.MODELS, model, MODELS[model])
    assert_equals_one_process(model, layout, optimizer="muon")
