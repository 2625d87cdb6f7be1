"""Plans of reinforcement learning, against hand calculations."""

import pytest

from forerun import workflow

GIB = 2**30
# Qwen3-4B: 36 layers, 8 key-value heads of 128 channels, and 4.02 billion parameters.
CACHE_BYTES_PER_TOKEN = 36 * 8 * 128 * 2 * 2
WEIGHT_BYTES = 2 * 4.02e9


def plan_of(rl=(), **sections):
    job = {
        "model": {"like": "qwen3-4b"},
        "lora": {},
        "rl": {"max_tokens": 2048} | dict(rl),
        "train": {"steps": 100, "global_batch": 8},
        "cluster": {"accelerator": "RTX-4090"},
    }
    return workflow.plan(job | sections)


def test_sampling_and_training_are_priced_apart():
    plan = plan_of()
    rl = plan["rl"]
    assert plan["fits"]
    assert (rl["reply_tokens"], rl["is_measured"], plan["basis"]) == (1024, False, "extrapolated")
    assert rl["sampling_seconds"] + rl["training_seconds"] == pytest.approx(plan["step_seconds"])
    assert plan["tokens"] == 100 * 8 * (128 + 8 * 1024)
    assert plan["peak_mem_gib"] == pytest.approx(max(rl["sampling_gib"], rl["training_gib"]))
    assert rl["sampling_gib"] * GIB > WEIGHT_BYTES + rl["cache_bytes"]
    assert rl["cache_bytes"] > rl["decoded_at_once"] * CACHE_BYTES_PER_TOKEN * (128 + 2048)
    # The longest reply alone reads the weights 2,048 times, at 1,008 GB/s at most.
    # Each reply token also reads the keys and values before it.
    read_bytes = 2048 * WEIGHT_BYTES + 64 * 1024 * (128 + 512) * CACHE_BYTES_PER_TOKEN
    assert 1 < rl["sampling_seconds"] / (read_bytes / 1008e9) < 3.5


def test_a_smaller_cache_makes_sampling_slower_and_a_larger_card_faster():
    seconds = plan_of()["rl"]["sampling_seconds"]
    small = plan_of({"cache_memory": "1.5 GiB"})["rl"]
    assert small["decoded_at_once"] == 3  # in slots of 2,560 tokens, one of which holds the prompt
    assert small["sampling_seconds"] > 5 * seconds
    assert plan_of(cluster={"accelerator": "H100-SXM"})["rl"]["sampling_seconds"] < seconds / 2


def test_the_planner_chooses_only_layouts_that_can_sample():
    plan = plan_of(model={"like": "qwen3-32b"}, lora=None, cluster={"accelerator": "H200", "gpus": 8})
    assert plan["layout"]["dp"] == 8
    assert plan["rl"]["sampling_gib"] > 2 * 32e9 / GIB


def test_a_model_that_no_rank_can_hold_does_not_fit():
    assert not plan_of(model={"like": "qwen3-32b"}, cluster={"accelerator": "RTX-4090", "gpus": 8})["fits"]
