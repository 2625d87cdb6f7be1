"""BF16 state under each kind of parallelism."""

import numpy as np
import pytest
from helpers import new_train_state, take_step
from worlds import odd_job, on_ranks

pytestmark = pytest.mark.slow


def trace(job, rank=0):
    train_state = new_train_state(job, rank=rank)
    first = {name: part.tensor.float().clone() for name, part in train_state.model.parts().items()}
    totals = [take_step(train_state, job, step) for step in range(1, 5)]
    parts = train_state.model.parts()
    changes = {name: ((tensor.float() - first[name]).numpy(), box) for name, (tensor, box) in parts.items()}
    return [(float(total.loss), float(total.grad_norm)) for total in totals], changes


@pytest.mark.parametrize(
    ("model", "optimizer", "precision", "layout"),
    [
        ("dense", "adamw", "bf16", {"dp": 2, "sharding": "none"}),
        ("tied", "muon", "fp32", {"dp": 2, "tp": 2, "sharding": "full"}),
        ("tied", "adamw", "bf16", {"dp": 2, "pp": 2, "sharding": "zero1"}),
        ("moe", "muon", "fp32", {"dp": 4, "ep": 2, "sharding": "hybrid"}),
        ("tied", "adamw", "bf16", {"dp": 4, "sharding": "hybrid", "offload": "optimizer"}),
    ],
    ids=str,
)
def test_ranks_follow_one_process_and_replicas_stay_identical(model, optimizer, precision, layout):
    train = {"optimizer": optimizer, "precision": precision, "state_dtype": "bf16", "micro_batch": 1}
    expected_steps, expected = trace(odd_job(model, **train))
    replicas = {}
    for steps, changes in on_ranks(trace, odd_job(model, layout, **train)):
        np.testing.assert_allclose(steps, expected_steps, rtol=0.02)
        for name, (change, box) in changes.items():
            np.testing.assert_array_equal(replicas.setdefault((name, box), change), change, err_msg=name)
    found = np.concatenate([change.ravel() for change in replicas.values()])
    wanted = np.concatenate([expected[name][0][box.slices].ravel() for name, box in replicas])
    assert np.linalg.norm(found - wanted) < 0.2 * np.linalg.norm(wanted)
