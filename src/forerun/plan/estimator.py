"""Price layouts of one workload on one kind of hardware. What layouts have in common is worked out once."""

from functools import cache, partial
from typing import NamedTuple

from forerun.job.layout import Layout
from forerun.job.schema import Recompute
from forerun.plan import memory, shares
from forerun.plan.activations import Activations, block_activations, gpu_block_activations
from forerun.plan.constants import CPU, Constants, fitted
from forerun.plan.hardware import GIB, Hardware
from forerun.plan.kernels import Kernels, Rates, block_kernels, head_kernels, redone_passes
from forerun.plan.memory import Flowing, Footprint, Held, Memory
from forerun.plan.shares import Pipeline, Stage, Units, Values
from forerun.plan.stack import stack_of
from forerun.plan.timing import NO_HOST_TRAFFIC, Around, MicroBatch, Priced, StepSeconds, Work, priced, whole_step
from forerun.plan.traffic import MOST_RAILS, DataTraffic, data_traffic, host_traffic
from forerun.plan.workload import Workload

# Assumed: what the CUDA context and NCCL take outside torch's count, and what fragmentation and error may add to it.
_GPU_RESERVED_BYTES, _GPU_USABLE_SHARE = 1.5 * GIB, 0.9
_NO_KERNELS = Kernels()


class _Axes(NamedTuple):
    """What follows from the axes and the schedule. It remembers micro-batches, for all shardings."""

    pipeline: Pipeline
    counts: dict[int, int]
    flowing: dict[tuple[int, Recompute, bool], list[Flowing]]
    priced: dict[tuple[int, Recompute, int], Priced]


class _Split(NamedTuple):
    """What follows from the sharding too."""

    axes: _Axes
    units: Units
    slowest: Values
    fullest: list[tuple[Stage, Values]]
    data: DataTraffic
    held: dict[bool, list[Held]]  # by whether the state is offloaded


class Estimator:
    """For layouts of `ranks` ranks."""

    def __init__(
        self,
        workload: Workload,
        hardware: Hardware,
        ranks: int,
        constants: Constants | None = None,
        memory_factor: float = 1.0,
    ) -> None:
        self.workload, self.hardware, self.ranks = workload, hardware, ranks
        self.constants = constants or (CPU if hardware.is_cpu else fitted().time)
        self.network, self.rates = hardware.network(ranks), Rates.of(hardware, ranks)
        self.stack, self._own = stack_of(workload, hardware, ranks), workload.own
        self._memory_factor = memory_factor
        if hardware.is_cpu:
            self.usable_bytes = hardware.memory_bytes / min(ranks, hardware.gpus_per_node)
        else:
            self.usable_bytes = (hardware.memory_bytes - _GPU_RESERVED_BYTES) * (_GPU_USABLE_SHARE if self._own else 1)
        teaching = workload.of_teacher()
        self._teacher = teaching and Estimator(teaching, hardware, 1 if not hardware.is_cpu else ranks, self.constants)
        self._axes_key: tuple[object, ...] = ()
        self._splits: dict[tuple[object, ...], _Split] = {}
        self._units: dict[tuple[int, ...], Units] = {}
        self._pipeline = cache(partial(shares.pipeline_of, workload))
        self.products = cache(partial(shares.block_products, workload))
        self._kernels, self._activations = cache(self._unit_kernels), cache(self._block_activations)

    def _split(self, layout: Layout) -> _Split:
        axes_key = layout.tp, layout.pp, layout.cp, layout.ep, layout.virtual_stages, layout.schedule
        if axes_key != self._axes_key:  # a search never returns to earlier axes, so only the latest are remembered
            teachers = layout.tp * layout.cp if self._teacher else 0
            self._axes = _Axes(self._pipeline(layout.pp, layout.virtual_stages, teachers), {}, {}, {})
            self._axes_key, self._splits = axes_key, {}
        key = layout.sharding, layout.shard_group
        if (split := self._splits.get(key)) is None:
            workload, unit_key = self.workload, (layout.tp, layout.ep, layout.shards, layout.pp)
            if (units := self._units.get(unit_key)) is None:
                units = self._units[unit_key] = shares.model_values(workload, layout)
            axes, pipeline, tied = self._axes, self._axes.pipeline, workload.shape.tied
            slowest = shares.stage_values(pipeline.slowest, units, tied)
            fullest = [(stage, shares.stage_values(stage, units, tied)) for stage in pipeline.fullest]
            data = data_traffic(workload, self.network, layout, pipeline.slowest, slowest)
            split = self._splits[key] = _Split(axes, units, slowest, fullest, data, {})
        return split

    def _count(self, axes: _Axes, layout: Layout, micro_batch: int) -> int:
        if (count := axes.counts.get(micro_batch)) is None:
            count = axes.counts[micro_batch] = self.workload.micro_batches(layout, micro_batch)
        return count

    def _unit_kernels(self, tp: int, cp: int, ep: int, rows: float, recompute: Recompute) -> list[tuple[float, ...]]:
        """For each field of `Kernels`: that of a dense block, a block with experts, and the head."""
        workload, moe = self.workload, self.workload.shape.moe
        of_block = partial(block_kernels, workload, self.rates, self.network)
        dense, routed = (
            of_block(self.products(kind, tp, ep), (tp, cp, ep), rows, recompute) if present else _NO_KERNELS
            for kind, present in ((False, not moe or moe.dense_layers), (True, moe))
        )
        head = head_kernels(workload, self.rates, tp, rows * workload.seq_len / cp)
        return list(zip(dense, routed, head, strict=True))

    def _block_activations(self, tp: int, ep: int, recompute: Recompute) -> tuple[Activations, Activations]:
        of_block = gpu_block_activations if self._own and not self.hardware.is_cpu else block_activations
        dense, moe = (of_block(self.workload, kind, tp, ep, recompute) for kind in (False, True))
        return dense, moe

    def slowest_stage(self, layout: Layout) -> Stage:
        return self._split(layout).axes.pipeline.slowest

    def footprint(self, layout: Layout, micro_batch: int) -> Footprint:
        """Of the fullest rank."""
        split = self._split(layout)
        if not self._own:
            blocks = self._activations(layout.tp, layout.ep, layout.recompute)
            count = self._count(split.axes, layout, micro_batch)
            return max(
                memory.other_footprint(self.workload, layout, stage, values, split.units, blocks, micro_batch, count)
                for stage, values in split.fullest
            )
        offloaded, key = layout.offload != "none", (micro_batch, layout.recompute, layout.offload == "all")
        if (held := split.held.get(offloaded)) is None:
            given = self.workload, self.hardware.is_cpu, layout
            held = split.held[offloaded] = [memory.own_held(*given, *rank, split.units) for rank in split.fullest]
        if (flowing := split.axes.flowing.get(key)) is None:
            blocks = self._activations(layout.tp, layout.ep, layout.recompute)
            count, on_cpu = self._count(split.axes, layout, micro_batch), self.hardware.is_cpu
            flowing = split.axes.flowing[key] = [
                memory.own_flowing(
                    self.workload, on_cpu, layout, stage, values, split.units, blocks, micro_batch, count
                )
                for stage, values in split.fullest
            ]
        most = 0.0
        for index, own in enumerate(held):
            items = memory.own_memory(own, flowing[index], self._memory_factor)
            if (total := sum(items)) > most:
                most, fullest, device = total, index, items
        return Footprint(most, Memory._make(device), *split.fullest[fullest], flowing[fullest].parked)

    def _rows(self, layout: Layout, micro_batch: int, count: int) -> float:
        """A pipeline pads its micro-batches to one size. Without one, the last may be short."""
        return micro_batch if layout.pp > 1 else layout.rows_per_rank(self.workload.global_batch) / count

    def _copy_bytes(self, layout: Layout) -> int:
        """A parameter and micro-batch: Forerun adds gradients up in FP32."""
        if not self._own:
            return 0
        if layout.sharding != "none" or self.workload.value_bytes == 4:
            return 12
        return 10 if layout.offload == "none" else 4

    def _micro_batch(self, split: _Split, layout: Layout, micro_batch: int) -> MicroBatch:
        workload, (_, dense, moe, _, last) = self.workload, split.axes.pipeline.slowest
        rows, tp, cp = (
            self._rows(layout, micro_batch, self._count(split.axes, layout, micro_batch)),
            layout.tp,
            layout.cp,
        )
        units = self._kernels(tp, cp, layout.ep, rows, layout.recompute)
        stream_bytes = rows * workload.seq_len * workload.shape.hidden * workload.value_bytes / (tp * cp)
        send = self.network.seconds("send", stream_bytes, layout.pp, self.ranks // layout.pp)
        copy_bytes = self._copy_bytes(layout)
        return MicroBatch(
            Kernels._make([dense * a + moe * b + last * c for a, b, c in units]),
            self.stack,
            *redone_passes(workload, layout.recompute),
            in_lockstep=tp > 1,
            tensor_rails=min(domain, MOST_RAILS) if tp > (domain := self.network.domain.gpus) else 0,
            sends=2 * layout.virtual_stages * send,
            master_copies=(split.slowest.common + split.slowest.experts) * copy_bytes / self.rates.bytes_per_s,
        )

    def _around(self, split: _Split, layout: Layout, micro_batch: int) -> Around:
        workload, values, (stage, others, _) = self.workload, split.slowest, split.axes.pipeline
        count, host, parked = self._count(split.axes, layout, micro_batch), NO_HOST_TRAFFIC, 0.0
        if layout.offload == "all":
            dense, moe = self._activations(layout.tp, layout.ep, layout.recompute)
            tokens = self._rows(layout, micro_batch, count) * workload.seq_len / layout.cp
            parked = tokens * (stage.dense * dense.kept + stage.moe * moe.kept)
        if layout.offload != "none":
            host = host_traffic(workload, self.hardware, values, parked)
        update = (16 * values.held + 12 * values.held_muon) / self.rates.bytes_per_s
        muon = values.muon_flops and values.muon_flops / self.rates.flops_per_s[workload.plain_precision]
        return Around(split.data, host, count, others / layout.virtual_stages, update, muon)

    def work(self, layout: Layout, micro_batch: int) -> Work:
        split = self._split(layout)
        return Work(self._micro_batch(split, layout, micro_batch), self._around(split, layout, micro_batch))

    def forward_seconds(self, rows: float, cp: int) -> float:
        """Of the whole model on one rank, with logits for a `cp`th of the tokens. Backward would take twice as long."""
        _, dense, moe, *_ = self._pipeline(1, 1, 0).slowest
        kernels = Kernels._make([dense * a + moe * b + c / cp for a, b, c in self._kernels(1, 1, 1, rows, "none")])
        # The mask that keeps documents apart leaves the kernel no half of the square to skip.
        masked = kernels._replace(attention=2 * kernels.attention)
        return float(priced(MicroBatch(masked, self.stack, 0, 0, 0, 0, 0, 0), self.constants).busy) / 3

    def step(self, layout: Layout, micro_batch: int) -> StepSeconds:
        split, key = self._split(layout), (micro_batch, layout.recompute, self._copy_bytes(layout))
        if (known := split.axes.priced.get(key)) is None:
            work, teacher = self._micro_batch(split, layout, micro_batch), 0.0
            if self._teacher and split.axes.pipeline.slowest.last:
                rows = self._rows(layout, micro_batch, self._count(split.axes, layout, micro_batch))
                teacher = self._teacher.forward_seconds(rows, layout.cp)
            known = split.axes.priced[key] = priced(work, self.constants, teacher)
        return whole_step(known, self._around(split, layout, micro_batch), self.constants)
