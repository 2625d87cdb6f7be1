"""A rank's share of the model: which blocks it runs, and how much of their weights it computes with and holds."""

from functools import partial
from typing import NamedTuple

from forerun.arch.fp8 import fp8_weights
from forerun.arch.layers import layer_specs, untrainable_features
from forerun.arch.memory import state_value_bytes
from forerun.arch.optimizers import optimizer_for
from forerun.arch.parameter_spec import ADAPTERS, HIDDEN_MATRICES, ParameterSpec
from forerun.arch.parameters import block_parameters, outer_parameters
from forerun.arch.pipeline_stages import stage_layers
from forerun.arch.quantization import frozen_bytes
from forerun.arch.sharding import held_box
from forerun.job.layout import Layout, RankCoordinates
from forerun.job.schema import StateDtype
from forerun.job.shape import Shape
from forerun.plan.step.workload import Precision, Workload


class RankBlocks(NamedTuple):
    """The blocks that one pipeline rank runs."""

    rank: int
    dense: int
    moe: int
    first: bool
    last: bool


class Pipeline(NamedTuple):
    busiest: tuple[RankBlocks, ...]  # those that may take the longest: only pricing them tells which does
    fullest: tuple[RankBlocks, ...]  # those that may need the most memory


class WeightMatmul(NamedTuple):
    """The matmul of one weight on one rank."""

    name: str
    outputs: float
    inputs: float
    rows_per_token: float
    matrices: float
    precision: Precision
    adapter_rank: int = 0


class ParamCounts(NamedTuple):
    """The parameter counts and update costs of a block or an embedding table, on one rank."""

    common: float  # parameters used in compute, outside routed experts. A quantized one counts by its size
    experts: float
    held: float  # parameters stored between steps
    master_bytes: float  # their master weights. The gradient sums take as many
    computed_master_bytes: float  # those that are in the 16-bit compute precision, and need no copies
    optimizer_bytes: float  # the optimizer state of the stored parameters
    update_bytes: float  # of memory traffic in a pass of the update
    gathered: float  # stored parameters whose update needs whole matrices
    update_flops: float
    frozen_bytes: float  # stored between steps. `held` leaves frozen weights out

    @property
    def state_bytes(self) -> float:
        """The bytes of master weights, gradient sums and optimizer state."""
        return 2 * self.master_bytes + self.optimizer_bytes

    @property
    def host_bytes(self) -> float:
        """The state that offload moves to the host."""
        return self.state_bytes - self.computed_master_bytes

    @property
    def has_bf16_state(self) -> bool:
        return self.master_bytes < 3 * self.held


# Of a dense block, a block with experts, one of the two tables, and the last norm.
Units = tuple[ParamCounts, ParamCounts, ParamCounts, ParamCounts]


def whole_model(shape: Shape) -> RankBlocks:
    dense = shape.moe.dense_layers if shape.moe else shape.layers
    return RankBlocks(0, dense, shape.layers - dense, True, True)


def pipeline_of(workload: Workload, pp: int, virtual_stages: int) -> Pipeline:
    shape = workload.shape
    if workload.published:
        layers = _even_split(shape.layers, pp)
    else:
        ranges = stage_layers(shape, pp * virtual_stages, workload.seq_len)
        layers = [[layer for stage in ranges[rank::pp] for layer in stage] for rank in range(pp)]
    first_moe = whole_model(shape).dense
    stages = [
        RankBlocks(rank, dense := sum(layer < first_moe for layer in own), len(own) - dense, rank == 0, rank == pp - 1)
        for rank, own in enumerate(layers)
    ]
    # An earlier rank has more micro-batches in flight.
    return Pipeline(
        _not_outdone(sorted(stages, key=lambda s: (s.last, s.dense + s.moe), reverse=True)), _not_outdone(stages)
    )


def _not_outdone(stages: list[RankBlocks]) -> tuple[RankBlocks, ...]:
    """Keep the head's stage, and each stage that has more blocks of some kind than any earlier one."""
    kept: list[RankBlocks] = []
    for stage in stages:
        if stage.last or not any(stage.dense <= other.dense and stage.moe <= other.moe for other in kept):
            kept.append(stage)
    return tuple(kept)


def _even_split(layers: int, pp: int) -> list[list[int]]:
    """Where layers do not divide, the ranks with the head and the embedding get fewer."""
    each, spare = divmod(layers, pp)
    ends = [rank * each + min(spare, max(0, rank - (spare < pp - 1))) for rank in range(pp + 1)]
    return [list(range(ends[rank], ends[rank + 1])) for rank in range(pp)]


def splits_experts_by_tp(workload: Workload, ep: int) -> bool:
    """Other trainers fold the tensor ranks into expert parallelism, and leave each expert whole."""
    return workload.own or ep == 1


def block_products(workload: Workload, moe: bool, tp: int, ep: int) -> list[WeightMatmul]:
    shape, products = workload.shape, []
    narrow = _narrow_names(workload, moe, tp)
    adapters = (
        spec
        for spec in block_parameters(layer_specs(shape)[-1 if moe else 0], shape.lora)
        if spec.name.endswith(".lora_B")
    )
    ranks = {spec.name.removesuffix("lora_B") + "weight": spec.size[-1] for spec in adapters}
    for weight in (
        spec for spec in block_parameters(layer_specs(shape)[-1 if moe else 0], shape.lora) if spec.is_matrix
    ):
        routed, dim = weight.role == "experts", weight.tp_dim
        sides = [float(side) for side in weight.size[-2:]]
        rows = float(shape.moe.top_k if shape.moe and routed else 1)
        if dim is not None and (not routed or splits_experts_by_tp(workload, ep)):
            sides[dim] /= tp
        elif not workload.own:
            rows /= tp
        precision = workload.precision if weight.name in narrow else workload.plain_precision
        matrices, rank = weight.size[0] / ep if routed else 1, ranks.get(weight.name, 0)
        products.append(WeightMatmul(weight.name, sides[0], sides[1], rows, matrices, precision, rank))
    return products


def _narrow_names(workload: Workload, moe: bool, tp: int) -> set[str]:
    shape = workload.shape
    if workload.precision in ("fp32", "bf16"):
        return set()
    if not workload.own:
        return {
            weight.name
            for weight in block_parameters(layer_specs(shape)[-1 if moe else 0], shape.lora)
            if weight.role in HIDDEN_MATRICES
        }
    experts = shape.moe.model_copy(update={"dense_layers": 0}) if shape.moe and moe else None
    converted = fp8_weights(
        shape.model_copy(update={"layers": 1, "moe": experts}), Layout(tp=tp), workload.fp8_min_width
    )
    return {weight.name.removeprefix("layers.0.") for weight in converted}


def expert_copies(workload: Workload, layout: Layout) -> int:
    """Return the number of ranks that compute with the same part of an expert."""
    return max(1, layout.dp * layout.cp * (1 if splits_experts_by_tp(workload, layout.ep) else layout.tp) // layout.ep)


def expert_shards(workload: Workload, layout: Layout) -> int:
    if workload.own:
        return layout.share_of(RankCoordinates(0, 0, 0, 0), experts=True).shards
    return (
        max(1, expert_copies(workload, layout) * layout.shards // (layout.dp * layout.cp)) if layout.shards > 1 else 1
    )


def model_values(workload: Workload, layout: Layout, state_dtype: StateDtype = "fp32") -> Units:
    shape = workload.shape
    outer = outer_parameters(shape)
    table = [spec for spec in outer if spec.name.startswith("embed_tokens.")]  # with any rows that LoRA trains
    norm = [spec for spec in outer if spec.name == "norm.weight"]
    dense, moe = (
        block_parameters(layer_specs(shape)[-1 if False else 0], shape.lora),
        block_parameters(layer_specs(shape)[-1 if True else 0], shape.lora) if shape.moe else [],
    )
    of = partial(_values, workload, layout, state_dtype)
    return of(dense), of(moe), of(table), of(norm)


def _values(workload: Workload, layout: Layout, state_dtype: StateDtype, weights: list[ParameterSpec]) -> ParamCounts:
    common = experts = held = optimizer_bytes = update_bytes = gathered = update_flops = frozen = 0.0
    master_bytes = computed_master_bytes = 0.0
    is_built = workload.own and not untrainable_features(workload.shape)
    for weight in weights:
        routed, dim = weight.role == "experts", weight.tp_dim
        split = layout.tp if dim is not None and (not routed or splits_experts_by_tp(workload, layout.ep)) else 1
        computed = weight.count / split / (layout.ep if routed else 1)
        even = computed / (expert_shards(workload, layout) if routed else layout.shards)
        box = held_box(weight, layout, RankCoordinates(0, 0, 0, layout.tp - 1))
        kept = box.values if is_built or weight.role in ADAPTERS else even
        if not weight.trainable:
            each_bytes = frozen_bytes(workload.shape, weight, box, workload.value_bytes) / max(box.values, 1)
            frozen, computed, kept = frozen + kept * each_bytes, computed * each_bytes / workload.value_bytes, 0
        elif weight.role in ADAPTERS:  # which are never gathered
            computed = 0
        common, experts, held = common + computed * (not routed), experts + computed * routed, held + kept
        optimizer = optimizer_for(workload.optimizer, weight)
        value_bytes = state_value_bytes(weight, state_dtype)
        master_bytes += kept * value_bytes
        if value_bytes == workload.value_bytes == 2 and not workload.fp16:
            computed_master_bytes += kept * value_bytes
        optimizer_bytes += kept * value_bytes * len(optimizer.state)
        update_bytes += kept * optimizer.traffic_bytes(value_bytes)
        if optimizer.matrix_flops:
            short, long = sorted(weight.size[-2:])
            gathered += kept
            # Ranks that share matrices take some of them whole, so a rank with any share does at least one.
            matrices = max(even / (short * long), 1 / workload.shape.layers * layout.pp)
            update_flops += matrices * optimizer.matrix_flops(
                short, long, workload.newton_schulz_steps, workload.value_bytes
            )
    return ParamCounts(
        common,
        experts,
        held,
        master_bytes,
        computed_master_bytes,
        optimizer_bytes,
        update_bytes,
        gathered,
        update_flops,
        frozen,
    )


def stage_values(stage: RankBlocks, values: Units, tied: bool) -> ParamCounts:
    _, dense, moe, first, last = stage
    tables = 1 if first and last and tied else first + last
    return ParamCounts._make([dense * a + moe * b + tables * c + last * d for a, b, c, d in zip(*values, strict=True)])
