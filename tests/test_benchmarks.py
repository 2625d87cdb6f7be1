import pytest

from benchmarks import gpu

TINY = {"layers": 2, "hidden": 32, "heads": 2, "vocab": 64}


@pytest.mark.slow
def test_the_gpus_moe_benchmark_runs_on_a_tiny_shape():
    """So that its own code is known to work before it costs a GPU's time."""
    (result,) = gpu.moe(TINY | {"moe": {"experts": 4}}, {"steps": 10, "seq_len": 8, "precision": "fp32"})
    assert 0 < result.measured < 100
