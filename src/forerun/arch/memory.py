"""Bytes that training holds on one device, exactly."""

from forerun.arch.optimizers import optimizer_for
from forerun.arch.parameters import counted_specs, params_trainable
from forerun.arch.quantization import frozen_bytes
from forerun.arch.sharding import held_box, rank_parameters
from forerun.job.diloco_spec import DilocoSpec
from forerun.job.layout import Layout, RankCoordinates
from forerun.job.shape import Shape

_ONE_PROCESS = Layout()
# Muon, and an offloaded AdamW, take this many values at a time: what stays in a CPU's cache, or fills a GPU.
UPDATE_CHUNK_VALUES = {"cpu": 2**20, "cuda": 2**25}


def state_bytes(
    shape: Shape, optimizer: str, layout: Layout = _ONE_PROCESS, seq_len: int = 1, rank: int = 0, value_bytes: int = 4
) -> int:
    """A rank's FP32 masters, gradients and optimizer state, and its frozen weights in `value_bytes` or packed."""
    place = layout.place_of(rank)
    boxes = ((weight, held_box(weight, layout, place)) for weight in rank_parameters(shape, layout, seq_len, place))
    return sum(
        box.values * (8 + optimizer_for(optimizer, weight).state_bytes)
        if weight.trainable
        else frozen_bytes(shape, weight, box, value_bytes)
        for weight, box in boxes
    )


def checkpoint_bytes(shape: Shape, optimizer: str) -> int:
    """FP32 masters and optimizer state."""
    specs = ((times, spec) for times, spec in counted_specs(shape) if spec.trainable)
    return sum(times * spec.count * (4 + optimizer_for(optimizer, spec).state_bytes) for times, spec in specs)


def resident_bytes(shape: Shape, layout: Layout, seq_len: int, place: RankCoordinates, value_bytes: int) -> int:
    """Under offload, the weights that stay on a rank's device. Its host stages gradients in as many bytes again."""
    return sum(
        held_box(weight, layout, place).values * (value_bytes if weight.sharded else 4)
        for weight in rank_parameters(shape, layout, seq_len, place)
    )


def outer_state_bytes(shape: Shape, diloco: DilocoSpec) -> int:
    """On the host of a DiLoCo worker's first rank: shared weights, their momentum, and what a delta leaves behind."""
    copies = 2 + (diloco.compression == "int4") + (diloco.fragments > 1) / diloco.fragments
    return round(4 * params_trainable(shape) * copies)


def logits_chunk_rows(vocab: int, for_gpu_backward: bool) -> int:
    """A CPU's chunk fits its cache. A GPU's is long enough for summing the head's gradient to cost little."""
    return max(4096, 2**28 // vocab) if for_gpu_backward else max(512, 2**21 // vocab)
