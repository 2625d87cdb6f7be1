import numpy as np
import pytest
from helpers import EXPERTS, tiny_shape
from hypothesis import assume, given
from hypothesis import strategies as st

from forerun.arch import parameter_specs, state_bytes
from forerun.arch.layout_rules import check_layout, layout_problems
from forerun.arch.pipeline_stages import stage_layers
from forerun.arch.presets import expand_model
from forerun.arch.sharding import held_box, rank_parameters
from forerun.core.errors import InputError
from forerun.job.layout import Devices, complete_layout
from forerun.job.machine import CPU_PROCESSES
from forerun.job.schema import LayoutSpec, ModelSpec
from forerun.job.shape import complete_shape

EIGHT_GPUS = Devices(8, 8, "GPUs")
TWO_NODES = Devices(16, 8, "launched ranks")
SHAPE = tiny_shape(layers=4, hidden=48, heads=12, kv_heads=6, moe=EXPERTS)


def completed(devices=CPU_PROCESSES, global_batch=16, **keys):
    return complete_layout(LayoutSpec(**keys), devices, "none", global_batch)


def preset(name):
    return complete_shape(expand_model(ModelSpec(like=name, context=2048)))


def test_data_parallelism_takes_the_devices_that_are_left():
    assert (completed().ranks, completed(EIGHT_GPUS).dp, completed(EIGHT_GPUS, tp=2).dp) == (1, 8, 4)
    assert (completed(EIGHT_GPUS, global_batch=3).dp, completed(TWO_NODES, pp=4).dp, completed(ep=2).dp) == (3, 4, 2)


def test_hybrid_shards_within_a_node():
    assert completed(TWO_NODES, sharding="hybrid").shards == 8
    assert completed(TWO_NODES, sharding="hybrid", tp=2).shards == 4


@pytest.mark.parametrize(
    ("keys", "devices", "message"),
    [
        ({"tp": 4}, CPU_PROCESSES, r"layout\.tp = 4 must divide model\.kv_heads = 6\. Nearest that would work: 3 or 6"),
        ({"tp": 2, "cp": 4}, CPU_PROCESSES, r"layout\.cp = 4 .*: 3 or 6"),
        ({"dp": 6, "ep": 4}, CPU_PROCESSES, r"layout\.ep = 4 .*: 2"),
        ({"pp": 5}, CPU_PROCESSES, r"layout\.pp = 5 .*: 4"),
        ({"pp": 2, "virtual_stages": 3}, CPU_PROCESSES, r"layout\.virtual_stages = 3 .*: 2"),
        ({"pp": 2, "virtual_stages": 2, "schedule": "GPipe"}, CPU_PROCESSES, "interleaved"),
        ({"dp": 6, "shard_group": 4}, CPU_PROCESSES, r"layout\.shard_group = 4 .*: 3 or 6"),
        ({"dp": 17}, CPU_PROCESSES, r"layout\.dp = 17 .*global_batch.*: 16"),
        ({"dp": 8, "tp": 2}, EIGHT_GPUS, r"layout\.dp = 8 .*16 ranks, but there are 8 GPUs.*: 4"),
        ({"dp": 4}, TWO_NODES, r"layout\.dp = 4 .*16 launched ranks.*: 16"),
    ],
)
def test_a_layout_that_cannot_work_names_the_key_and_the_nearest_values(keys, devices, message):
    with pytest.raises(InputError, match=message):
        check_layout(completed(devices, **keys), SHAPE, 16, devices)


@given(
    st.fixed_dictionaries({axis: st.sampled_from([1, 1, 2, 3, 4]) for axis in ("dp", "tp", "pp", "cp")}),
    st.sampled_from([1, 2]),
    st.sampled_from(["none", "full", "hybrid"]),
)
def test_the_ranks_boxes_cover_every_weight_evenly(axes, ep, sharding):
    layout = completed(**axes, ep=ep, sharding=sharding)
    assume(not layout_problems(layout, SHAPE, 16))
    holders = {weight.name: np.zeros(weight.size, int) for weight in parameter_specs(SHAPE)}
    for place in map(layout.place_of, range(layout.ranks)):
        for weight in rank_parameters(SHAPE, layout, 16, place):
            holders[weight.name][held_box(weight, layout, place).slices] += 1
    assert all(counts.min() == counts.max() >= 1 for counts in holders.values())
    if sharding == "full":
        assert holders["layers.0.mlp.experts.up_proj.weight"].max() == holders["lm_head.weight"].max() == 1


@pytest.mark.parametrize(
    ("shape", "keys"),
    [
        (preset("smollm2-135m"), {"dp": 7}),
        (preset("mixtral-8x7b"), {"dp": 16, "tp": 2}),
        (preset("gh200-21b"), {"dp": 8, "ep": 4, "cp": 2}),
        (tiny_shape(moe=EXPERTS | {"experts": 6}), {"dp": 4}),
    ],
)
def test_no_rank_holds_a_tenth_more_than_the_mean_under_full(shape, keys):
    layout = completed(sharding="full", **keys)
    held = [state_bytes(shape, "muon", layout, 2048, rank) for rank in range(layout.ranks)]
    assert max(held) < 1.1 * np.mean(held)
    assert sum(held) == pytest.approx(state_bytes(shape, "muon"), rel=0.06)  # norms and routers are copied


def test_stages_are_balanced_for_the_head():
    # Qwen3-0.6B's head costs as much as eight of its 28 layers.
    assert [len(layers) for layers in stage_layers(preset("qwen3-0.6b"), 2, 2048)] == [18, 10]
    assert [len(layers) for layers in stage_layers(tiny_shape(layers=4, vocab=5000), 2, 64)] == [4, 0]


@given(st.integers(1, 12), st.integers(1, 12), st.sampled_from([300, 30_000]))
def test_stages_hold_every_layer_once_and_in_order(layers, stages, vocab):
    assume(stages <= layers)
    split = stage_layers(tiny_shape(layers=layers, vocab=vocab), stages, 64)
    assert ([layer for part in split for layer in part], len(split)) == (list(range(layers)), stages)
    assert all(split[:-1])
