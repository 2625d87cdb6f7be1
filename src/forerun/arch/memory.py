"""Bytes that training holds on one device, exactly."""

from forerun.arch.optimizers import optimizer_for
from forerun.arch.parameter_spec import ParameterSpec
from forerun.arch.parameters import counted_specs, params_trainable
from forerun.arch.quantization import frozen_bytes
from forerun.arch.sharding import held_box, rank_parameters
from forerun.job.diloco_spec import DilocoSpec
from forerun.job.layout import Layout, RankCoordinates
from forerun.job.schema import StateDtype
from forerun.job.shape import Shape

_ONE_PROCESS = Layout()
# Muon, and any update of BF16 or offloaded state, take this many values at a time, to suit a CPU's cache or a GPU.
UPDATE_CHUNK_VALUES = {"cpu": 2**20, "cuda": 2**25}
# Under offload, the backward pass waits once this many bytes of gradients are on their way to the host.
MAX_LEAVING_GRADIENT_BYTES = 2**30


def state_value_bytes(weight: ParameterSpec, state_dtype: StateDtype) -> int:
    """Of a value of its master weight, gradient sum and optimizer state. Norms, routers and adapters are small."""
    return 2 if state_dtype == "bf16" and weight.sharded and weight.trainable else 4


def state_bytes(
    shape: Shape,
    optimizer: str,
    layout: Layout = _ONE_PROCESS,
    seq_len: int = 1,
    rank: int = 0,
    value_bytes: int = 4,
    state_dtype: StateDtype = "fp32",
) -> int:
    """A rank's masters, gradients and optimizer state, and its frozen weights in `value_bytes` or packed."""
    place = layout.place_of(rank)
    boxes = ((weight, held_box(weight, layout, place)) for weight in rank_parameters(shape, layout, seq_len, place))
    return sum(
        box.values * state_value_bytes(weight, state_dtype) * (2 + len(optimizer_for(optimizer, weight).state))
        if weight.trainable
        else frozen_bytes(shape, weight, box, value_bytes)
        for weight, box in boxes
    )


def master_bytes(shape: Shape, state_dtype: StateDtype) -> int:
    """The trained weights, as a run keeps and exports them."""
    specs = counted_specs(shape)
    return sum(times * spec.count * state_value_bytes(spec, state_dtype) for times, spec in specs if spec.trainable)


def checkpoint_bytes(shape: Shape, optimizer: str, state_dtype: StateDtype = "fp32") -> int:
    """Masters and optimizer state."""
    return sum(
        times * spec.count * state_value_bytes(spec, state_dtype) * (1 + len(optimizer_for(optimizer, spec).state))
        for times, spec in counted_specs(shape)
        if spec.trainable
    )


def resident_bytes(shape: Shape, layout: Layout, seq_len: int, place: RankCoordinates, value_bytes: int) -> int:
    """Under offload, the weights that stay on a rank's device."""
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
