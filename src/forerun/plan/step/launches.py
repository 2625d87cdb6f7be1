"""The kernels that Forerun's trainer launches on a GPU, and the host's work around them.

The counts are from `make gpu-dry ARGS="CASE --kernels 1"`. There the host's time is proportional to the number of
kernels, compiled or not. Its other work, such as FSDP's hooks, is stated as the launches that would take as long.
"""

from collections.abc import Sequence
from typing import NamedTuple

from forerun.job.layout import Layout
from forerun.plan.hardware import Hardware
from forerun.plan.step.block_kinds import BlockKind
from forerun.plan.step.rank_share import RankBlocks
from forerun.plan.step.workload import Workload


class Launches(NamedTuple):
    kernels: float = 0.0
    host_work: float = 0.0  # in launches, those of the kernels included


class _BlockKernels(NamedTuple):
    """Of a block's forward and backward pass. The other fields add to the first."""

    dense: int
    adapters: int
    quantized: int  # frozen weights, whether they are restored or multiplied in 8 bits
    narrow: int  # FP8 products with trained weights
    experts: int


NO_LAUNCHES = Launches()
_COMPILED = _BlockKernels(dense=54, adapters=43, quantized=13, narrow=59, experts=44)
_EAGER = _BlockKernels(dense=105, adapters=89, quantized=79, narrow=560, experts=105)
_KERNELS_PER_LOOPED_EXPERT = 8
_KERNELS_PER_LOOPED_EXPERT_WITH_ADAPTERS = 24
_RECOMPUTED_SHARE = {"none": 0.0, "selective": 1 / 6, "full": 1 / 3}
# For each block.
_UPDATE = {"adamw": Launches(kernels=3, host_work=40), "muon": Launches(kernels=33, host_work=90)}
_BF16_GRADIENT_SUMS = Launches(kernels=9, host_work=50)  # a compiled call for each parameter
_SHARDING_WORK = {"none": 0, "zero1": 55, "zero2": 60, "hybrid": 100, "full": 100}
_TENSOR_PARALLEL_WORK = 95
_CONTEXT_PARALLEL_WORK = 190
_EXPERT_PARALLEL_WORK = 150
_PIPELINE_WORK = 150  # assumed, for a stage's sends, receives and bookkeeping in each micro-batch


def _dense_kernels(workload: Workload) -> float:
    counts = _COMPILED if workload.compiled else _EAGER
    lora = workload.shape.lora
    kernels = counts.dense
    if lora:
        kernels += counts.adapters
    if lora and lora.quantize:
        kernels += counts.quantized
    if workload.precision != workload.plain_precision and not lora:
        kernels += counts.narrow
    return kernels


def _expert_kernels(workload: Workload, hardware: Hardware, layout: Layout) -> float:
    shape = workload.shape
    kernels: float = (_COMPILED if workload.compiled else _EAGER).experts
    if shape.moe and workload.loops_over_experts(hardware.has_grouped_matmul):
        per_expert = _KERNELS_PER_LOOPED_EXPERT_WITH_ADAPTERS if shape.lora else _KERNELS_PER_LOOPED_EXPERT
        kernels += per_expert * shape.moe.experts / layout.ep
    return kernels


def _collective_work(layout: Layout) -> float:
    tensor_work = _TENSOR_PARALLEL_WORK if layout.tp > 1 else 0
    return tensor_work + (_CONTEXT_PARALLEL_WORK if layout.cp > 1 else 0)


def least_block_work(workload: Workload, layout: Layout) -> float:
    return _dense_kernels(workload) + _collective_work(layout)


def pipeline_work(layout: Layout) -> float:
    return _PIPELINE_WORK * layout.virtual_stages if layout.pp > 1 else 0


def block_launches(
    workload: Workload, hardware: Hardware, layout: Layout, has_bf16_state: bool, kind: BlockKind | None = None
) -> Launches:
    """Without `kind`, those of a dense block."""
    has_experts = kind is not None and kind.layer.experts is not None
    kernels = _dense_kernels(workload)
    other_work = _collective_work(layout)
    if has_experts:
        kernels += _expert_kernels(workload, hardware, layout)
    if has_experts and layout.ep > 1:
        other_work += _EXPERT_PARALLEL_WORK
    passes = 1 + _RECOMPUTED_SHARE[layout.recompute]
    sharding_work = _SHARDING_WORK[layout.sharding] if layout.shards > 1 else 0
    sums = _BF16_GRADIENT_SUMS if has_bf16_state else NO_LAUNCHES
    return Launches(passes * kernels + sums.kernels, passes * (kernels + other_work) + sharding_work + sums.host_work)


def stage_launches(blocks: Sequence[Launches], ends: Launches, stage: RankBlocks, layout: Layout) -> Launches:
    """Of one micro-batch. `blocks` has those of each kind, and `ends` those of the embedding, the mask and the loss."""
    kernels = stage.total(block.kernels for block in blocks)
    host_work = stage.total(block.host_work for block in blocks) + pipeline_work(layout)
    if stage.last:
        return Launches(kernels + ends.kernels, host_work + ends.host_work)
    return Launches(kernels, host_work)


def update_launches(workload: Workload, stage: RankBlocks) -> Launches:
    of_block = _UPDATE.get(workload.optimizer, _UPDATE["muon"])
    blocks = sum(stage.blocks)
    return Launches(blocks * of_block.kernels, blocks * of_block.host_work)
