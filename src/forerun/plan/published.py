"""A table of runs with the columns of the published ones. What describes a run is read apart from what it measured."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from forerun.counts.variants import total_parameters
from forerun.job.cluster_spec import ClusterSpec
from forerun.job.errors import InputError
from forerun.job.hardware import Accelerator, catalogue, find_accelerator
from forerun.job.layout import Layout
from forerun.job.schema import Recompute, Sharding
from forerun.job.shape import MoeShape, Shape
from forerun.job.sheets import Row, read_sheet
from forerun.job.variants import Departures, Latent, Variant, departures_of
from forerun.plan.hardware import Hardware, listed_hardware
from forerun.plan.workload import Precision, Workload

_REQUIRED = ("layers", "hidden", "seq_len", "accelerator")
_NUMERIC = (
    *("layers", "hidden", "ffn_hidden", "vocab", "params_b", "seq_len", "gpus", "internode_gbps_per_gpu"),
    *("global_batch_seqs", "step_seconds", "tokens_per_s_per_gpu", "tflops_per_gpu", "peak_mem_gib"),
)
# The first of these that a cell holds, as in "mxfp8" or "bf16-mixed".
_PRECISIONS: dict[str, Precision] = {
    "fp4": "fp4",
    "fp8": "fp8",
    "float8": "fp8",
    "int8": "fp8",
    "16": "bf16",
    "32": "fp32",
}
_SHARDINGS: dict[str, Sharding] = {
    **dict.fromkeys(["none", "no", "ddp", "zero0"], "none"),
    **{"zero1": "zero1", "zero2": "zero2"},
    **dict.fromkeys(["full", "zero3", "fsdp"], "full"),
    **dict.fromkeys(["hybrid", "hsdp"], "hybrid"),
}
_RECOMPUTES: dict[str, Recompute] = {
    **dict.fromkeys(["none", "no", "false"], "none"),
    **dict.fromkeys(["selective", "partial"], "selective"),
    **dict.fromkeys(["full", "yes", "true"], "full"),
}
_MOST_LAYERS, _MOST_RANKS = 10_000, 2**24
_USUAL_VOCAB, _USUAL_BATCH_TOKENS = 50_304, 2**22


@dataclass(frozen=True)
class Described:
    """A run as its row describes it. None stands for an empty cell whose usual value depends on what fits."""

    workload: Workload
    hardware: Hardware
    layout: Layout
    sharding: Sharding | None
    recompute: Recompute | None
    micro_batch: int | None


class Measured(NamedTuple):
    tokens_per_s_per_gpu: float | None
    peak_mem_gib: float | None
    fits: bool | None


class Run(NamedTuple):
    id: str
    source: str
    described: Described
    measured: Measured


def read_runs(path: Path, additions: str | None = None) -> list[Run]:
    """`additions` names a user's own accelerators."""
    listed, runs = catalogue(additions), []
    for number, row in enumerate(read_sheet(path, _REQUIRED, _NUMERIC), 1):
        described = _describe(row, listed)
        runs.append(Run(row.cells.get("id") or str(number), row.text("source"), described, _measured(row, described)))
    if not runs:
        raise InputError(f"{path} has no rows under its header.")
    return runs


def _measured(row: Row, described: Described) -> Measured:
    rate, workload = row.number("tokens_per_s_per_gpu"), described.workload
    if not rate and (seconds := row.number("step_seconds")) and row.text("global_batch_seqs"):
        rate = workload.global_batch * workload.seq_len / seconds / described.layout.ranks
    fits = False if row.text("fits").lower() == "oom" else row.flag("fits")
    return Measured(rate or None, row.number("peak_mem_gib") or None, fits)


def _needed(row: Row, column: str, most: int = 2**31) -> int:
    if (count := row.count(column, most=most)) is None:
        raise row.error(column, "a prediction needs it")
    return count


def _describe(row: Row, listed: dict[str, Accelerator]) -> Described:
    if not row.text("accelerator"):
        raise row.error("accelerator", "a prediction needs it. Remove a row that describes no run")
    try:
        accelerator = find_accelerator(row.text("accelerator"), listed)
    except InputError as error:
        raise row.error("accelerator", str(error)) from error
    if row.text("precision").lower() == "tf32":  # FP32 values, at half the 16-bit rate
        peaks = accelerator.peak_flops_per_s
        accelerator = replace(
            accelerator, peak_flops_per_s=peaks | {"fp32": peaks.get("bf16", max(peaks.values())) / 2}
        )
    gbps = row.number("internode_gbps_per_gpu", most=1e9)
    cluster = ClusterSpec(
        gpus_per_node=row.count("gpus_per_node"), internode_gbps_per_gpu=max(gbps, 1e-3) if gbps else None
    )
    hardware, shape, seq_len = listed_hardware(accelerator, cluster), _shape(row), _needed(row, "seq_len")
    layout, micro_batch = _layout(row, shape, hardware), row.count("micro_batch")
    usual_rows = (micro_batch or 1) * max(layout.pp, _USUAL_BATCH_TOKENS // (seq_len * layout.dp * (micro_batch or 1)))
    precision, flash = _precision(row), row.flag("flash_attention")
    sequence_parallel = row.flag("sequence_parallel")
    flash = accelerator.family != "volta" if flash is None else flash
    workload = Workload(
        shape,
        seq_len,
        row.count("global_batch_seqs") or layout.dp * usual_rows,
        precision,
        value_bytes=4 if precision == "fp32" else 2,
        trainer="megatron",
        flash_attention=flash,
        sequence_parallel=hardware.is_recent if sequence_parallel is None else sequence_parallel,
    )
    sharding, recompute = row.choice("sharding", _SHARDINGS), row.choice("recompute", _RECOMPUTES)
    return Described(workload, hardware, layout, sharding, recompute, micro_batch)


def _precision(row: Row) -> Precision:
    cell = row.text("precision").lower() or "bf16"
    if (precision := next((meaning for part, meaning in _PRECISIONS.items() if part in cell), None)) is None:
        raise row.error("precision", "expected fp32, tf32, bf16, fp16, fp8 or fp4")
    return precision


def _layout(row: Row, shape: Shape, hardware: Hardware) -> Layout:
    tp, pp, cp, ep = (row.count(axis, most=_MOST_RANKS) or 1 for axis in ("tp", "pp", "cp", "ep"))
    gpus, dp = row.count("gpus", most=_MOST_RANKS), row.count("dp", most=_MOST_RANKS)
    if gpus and (gpus % (tp * pp * cp) or (dp and dp * tp * pp * cp != gpus)):
        raise row.error("gpus", f"expected dp x tp x pp x cp = {(dp or 1) * tp * pp * cp}, with ep inside them")
    if pp > _MOST_LAYERS:
        raise row.error("pp", f"expected at most {_MOST_LAYERS:,} stages")
    usual_stages = max(1, min(4, shape.layers // pp // 2)) if hardware.is_recent else 1
    virtual_stages = (row.count("virtual_stages", least=0, most=_MOST_LAYERS) or usual_stages) if pp > 1 else 1
    dp = dp or (gpus or tp * pp * cp) // (tp * pp * cp)
    return Layout(dp=dp, tp=tp, pp=pp, cp=cp, ep=ep if shape.moe else 1, virtual_stages=virtual_stages)


def _shape(row: Row) -> Shape:
    layers, hidden, mla = _needed(row, "layers", _MOST_LAYERS), _needed(row, "hidden"), row.flag("mla")
    heads, gated = row.count("heads") or max(1, hidden // 128), row.flag("gated_mlp")
    gated = row.text("family").lower() != "gpt" if gated is None else gated
    ffn_hidden = row.count("ffn_hidden", least=0) or (round(8 * hidden / 3) if gated else 4 * hidden)
    keys: dict[str, Any] = {"layers": layers, "hidden": hidden, "heads": heads, "ffn_hidden": ffn_hidden, "context": 1}
    keys["kv_heads"] = heads if mla else row.count("kv_heads") or heads
    keys["head_dim"] = 192 if mla else row.count("head_dim") or math.ceil(hidden / heads)
    keys["vocab"], tied = row.count("vocab") or _USUAL_VOCAB, row.flag("tied")
    keys["tied"] = not gated if tied is None else tied
    keys["window"], every = row.count("window", least=0) or 0, row.count("global_every", least=0)
    keys["global_layers"] = tuple(range(every - 1, layers, every)) if every and keys["window"] else ()
    if (experts := row.count("experts", least=0) or 0) > 1:
        width = row.count("expert_ffn_hidden") or ffn_hidden
        keys["moe"] = MoeShape(
            experts=experts,
            top_k=row.count("top_k", most=experts) or 2,
            expert_hidden=width,
            shared_hidden=width * (row.count("shared_experts", least=0) or 0),
            dense_layers=row.count("dense_layers", least=0, most=layers - 1) or 0,
        )
    shape = Variant(**keys, departures=Departures(plain_mlp=not gated, latent=Latent() if mla else None))
    if not (row.text("ffn_hidden") or shape.moe) and (billions := row.number("params_b")):
        missing = (1e9 * billions - total_parameters(shape)) / (layers * hidden * (3 if gated else 2))
        return shape.model_copy(update={"ffn_hidden": max(hidden, ffn_hidden + round(missing))})
    return shape


def with_settings(
    described: Described, sharding: Sharding, recompute: Recompute, lean: bool
) -> tuple[Workload, Layout]:
    layout, hardware = described.layout, described.hardware
    ranks = layout.dp * layout.cp
    group = math.gcd(ranks, max(1, hardware.domain_gpus // layout.tp)) if sharding == "hybrid" else None
    layout = layout.model_copy(update={"sharding": sharding, "recompute": recompute, "shard_group": group})
    is_fsdp = sharding in ("full", "hybrid") or (sharding == "zero2" and layout.pp == 1)
    eager = not (is_fsdp or hardware.is_recent or departures_of(described.workload.shape).plain_mlp)
    return replace(described.workload, trainer="fsdp" if is_fsdp else "megatron", eager=eager, lean=lean), layout
