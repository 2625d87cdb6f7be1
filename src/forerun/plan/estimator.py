"""Price layouts of one workload on one kind of hardware. What layouts have in common is worked out once."""

from functools import cache, partial
from typing import Any, NamedTuple

from forerun.job.layout import Layout
from forerun.job.schema import Recompute
from forerun.plan import memory, shares
from forerun.plan.constants import CPU, Constants, MemoryConstants, fitted
from forerun.plan.hardware import GIB, Hardware
from forerun.plan.kernels import Kernels, Rates, block_kernels, head_kernels, redone_passes
from forerun.plan.memory import Activations, Footprint
from forerun.plan.shares import Pipeline, Stage, Values
from forerun.plan.stack import stack_of
from forerun.plan.timing import NO_HOST_TRAFFIC, StepSeconds, Work, step_seconds
from forerun.plan.traffic import DataTraffic, data_traffic, host_traffic
from forerun.plan.workload import Workload

# Assumed: what the CUDA context and NCCL take outside torch's count, and what fragmentation and error may add to it.
_GPU_RESERVED_BYTES, _GPU_USABLE_SHARE = 1.5 * GIB, 0.9
_NO_KERNELS = Kernels()


class _Split(NamedTuple):
    """What follows from the axes and the sharding."""

    pipeline: Pipeline
    units: tuple[Values, Values, Values]
    slowest: Values
    fullest: list[tuple[Stage, Values]]
    data: DataTraffic


class Estimator:
    """For layouts of `ranks` ranks."""

    def __init__(
        self,
        workload: Workload,
        hardware: Hardware,
        ranks: int,
        constants: Constants | None = None,
        memory_constants: MemoryConstants | None = None,
        memory_factor: float = 1.0,
    ) -> None:
        self.workload, self.hardware, self.ranks = workload, hardware, ranks
        self.constants = constants or (CPU if hardware.is_cpu else fitted().time)
        self.network, self.rates = hardware.network(ranks), Rates.of(hardware, ranks)
        self.stack = stack_of(workload, hardware, ranks)
        self._is_eager = workload.trainer == "megatron" and self.stack.composed > 0 and not hardware.is_recent
        if workload.own:
            self._footprint = partial(memory.own_footprint, workload, hardware.is_cpu, memory_factor)
            self.usable_bytes = _GPU_USABLE_SHARE * (hardware.memory_bytes - _GPU_RESERVED_BYTES)
        else:
            memory_constants = memory_constants or fitted().memory
            self._footprint = partial(memory.other_footprint, workload, memory_constants, self._is_eager)
            self.usable_bytes = memory_constants.usable_share * hardware.memory_bytes
        if hardware.is_cpu:
            self.usable_bytes = hardware.memory_bytes / min(ranks, hardware.gpus_per_node)
        # For each micro-batch, Forerun casts the masters, casts their gradients back, and adds those up.
        self._copy_bytes = (12 if workload.value_bytes == 4 else 24) * workload.own
        self._splits: dict[tuple[object, ...], _Split] = {}
        self._units: dict[tuple[int, ...], tuple[Values, Values, Values]] = {}
        self._pipeline = cache(partial(shares.pipeline_of, workload))
        self.products = cache(partial(shares.block_products, workload))
        self._kernels, self._activations = cache(self._unit_kernels), cache(self._block_activations)

    def _split(self, layout: Layout) -> _Split:
        key = (layout.tp, layout.pp, layout.cp, layout.ep, layout.virtual_stages, layout.sharding, layout.shard_group)
        if (split := self._splits.get(key)) is None:
            workload, unit_key = self.workload, (layout.tp, layout.ep, layout.shards, layout.pp)
            if (units := self._units.get(unit_key)) is None:
                units = self._units[unit_key] = shares.model_values(workload, layout)
            pipeline, tied = self._pipeline(layout.pp, layout.virtual_stages), workload.shape.tied
            slowest = shares.stage_values(pipeline.slowest, units, tied)
            fullest = [(stage, shares.stage_values(stage, units, tied)) for stage in pipeline.fullest]
            data = data_traffic(workload, self.network, layout, pipeline.slowest, slowest)
            split = self._splits[key] = _Split(pipeline, units, slowest, fullest, data)
        return split

    def _unit_kernels(self, tp: int, cp: int, ep: int, rows: float, recompute: Recompute) -> list[tuple[float, ...]]:
        """For each field of `Kernels`: that of a dense block, a block with experts, and the head."""
        workload, moe = self.workload, self.workload.shape.moe
        dense, routed = (
            block_kernels(
                workload, self.rates, self.network, self.products(kind, tp, ep), (tp, cp, ep), rows, recompute
            )
            if present
            else _NO_KERNELS
            for kind, present in ((False, not moe or moe.dense_layers), (True, moe))
        )
        return list(
            zip(dense, routed, head_kernels(workload, self.rates, tp, rows * workload.seq_len / cp), strict=True)
        )

    def _block_activations(self, tp: int, ep: int, recompute: Recompute) -> tuple[Activations, Activations]:
        dense, moe = (memory.block_activations(self.workload, kind, tp, ep, recompute) for kind in (False, True))
        return dense, moe

    def slowest_stage(self, layout: Layout) -> Stage:
        return self._split(layout).pipeline.slowest

    def footprint(self, layout: Layout, micro_batch: int) -> Footprint:
        """Of the fullest rank."""
        split, count = self._split(layout), self.workload.micro_batches(layout, micro_batch)
        blocks = self._activations(layout.tp, layout.ep, layout.recompute)
        return max(
            [
                self._footprint(layout, stage, values, split.units, blocks, micro_batch, count)
                for stage, values in split.fullest
            ]
        )

    def bytes_under(self, constants: MemoryConstants, layout: Layout, micro_batch: int) -> Any:
        """For the fit, where each constant is an array: the fullest rank's total under other constants."""
        fullest, count = self.footprint(layout, micro_batch), self.workload.micro_batches(layout, micro_batch)
        shared = (
            self._split(layout).units,
            self._activations(layout.tp, layout.ep, layout.recompute),
            micro_batch,
            count,
        )
        return memory.other_footprint(
            self.workload, constants, self._is_eager, layout, fullest.stage, fullest.values, *shared
        ).total

    def work(self, layout: Layout, micro_batch: int) -> Work:
        workload, split, rates = self.workload, self._split(layout), self.rates
        tp, pp, cp, virtual = layout.tp, layout.pp, layout.cp, layout.virtual_stages
        count, (_, dense, moe, _, last), values = (
            workload.micro_batches(layout, micro_batch),
            split.pipeline.slowest,
            split.slowest,
        )
        # A pipeline pads its micro-batches to one size. Without one, the last may be short.
        rows = micro_batch if pp > 1 else layout.rows_per_rank(workload.global_batch) / count
        units = self._kernels(tp, cp, layout.ep, rows, layout.recompute)
        tokens, sends, host = rows * workload.seq_len / cp, 0.0, NO_HOST_TRAFFIC
        if pp > 1:
            size_bytes = tokens * workload.shape.hidden * workload.value_bytes / tp
            sends = 2 * virtual * self.network.seconds("send", size_bytes, pp, self.ranks // pp)
        if layout.offload != "none":
            blocks = self._activations(tp, layout.ep, layout.recompute)
            parked = tokens * (dense * blocks[0].kept + moe * blocks[1].kept) * (layout.offload == "all")
            host = host_traffic(workload, self.hardware, values, parked)
        return Work(
            Kernels._make([dense * a + moe * b + last * c for a, b, c in units]),
            split.data,
            self.stack,
            host,
            count,
            *redone_passes(workload, layout.recompute),
            0.0 if workload.trainer == "forerun" else 1 - 1 / cp,
            tp > 1,
            split.pipeline.others / virtual,
            sends,
            (values.common + values.experts) * self._copy_bytes / rates.bytes_per_s if host is NO_HOST_TRAFFIC else 0.0,
            (16 * values.held + 12 * values.held_muon) / rates.bytes_per_s,
            values.muon_flops / rates.flops_per_s[workload.plain_precision],
        )

    def step(self, layout: Layout, micro_batch: int) -> StepSeconds:
        return step_seconds(self.work(layout, micro_batch), self.constants)
