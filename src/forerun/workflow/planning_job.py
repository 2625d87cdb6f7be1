"""Turn a job file into what the planner prices: the job as `train` would resolve it on the hardware that it names."""

import math
from pathlib import Path
from typing import NamedTuple

from forerun.job.errors import InputError
from forerun.job.hf_config import family_of
from forerun.job.layout import Devices
from forerun.job.like import spell_out_with_departures
from forerun.job.machine import CPU_PROCESSES, Machine, cpu_has_fast_bf16
from forerun.job.resolved import ResolvedJob
from forerun.job.schema import Job, ModelSpec
from forerun.job.shape import Shape, complete_shape
from forerun.job.urls import is_url
from forerun.job.variants import Departures, Variant
from forerun.plan.calibration import Calibration
from forerun.plan.grid import Series, read_grid
from forerun.plan.hardware import Hardware, cpu_threads, device_hardware, hardware_of
from forerun.plan.phases import BYTES_PER_TOKEN
from forerun.plan.remarks import has_fp8
from forerun.plan.teacher import teacher_shape
from forerun.workflow.choosing import planned_job, with_own_speed
from forerun.workflow.sizing import Text, resolve

_NO_STORE = "store"
_AMPLE_TEXT = Text(train_tokens=2**62, tokenizer_vocab=32_768)
_TRAINED_SHARE = 0.95
# Assumed text bytes for each stored byte.
_EXPANSION = {".gz": 3.0, ".zst": 3.0, ".zstd": 3.0, ".bz2": 3.7, ".xz": 3.7, ".zip": 2.7, ".parquet": 1.7}
_MOST_CHOSEN_BATCH_TOKENS, _MOST_SEQ_LEN = 2**26, 2**24


class Prospect(NamedTuple):
    job: ResolvedJob
    hardware: Hardware
    gpus: int  # that are there for each site; the layout may use fewer
    notes: list[str]
    grid: list[Series]


def hardware_for(job: Job, calibration: Calibration) -> Hardware:
    """A job that names no accelerator is for the one that its calibration ran on, or else for this CPU."""
    cluster, run = job.cluster, calibration.run
    if run and run.kind == "unlisted" and cluster.accelerator in (None, run.accelerator):
        return device_hardware(
            run.accelerator, run.matmul_flops_per_s, run.memory_bytes, cluster.host_memory or 0, cluster
        )
    if run and not cluster.accelerator:
        cluster = cluster.model_copy(update={"accelerator": run.accelerator})
    if not cluster.accelerator and (cluster.gpus or 1) > 1:
        raise InputError(f'cluster.gpus = {cluster.gpus:,} needs cluster.accelerator, such as "H100-SXM".')
    return hardware_of(cluster, job.fabric)


def prospect_of(given: Job, calibration: Calibration) -> Prospect:
    """Micro-batch, sharding, recompute and offload are yet to be chosen."""
    if (given.train.seq_len or 0) > _MOST_SEQ_LEN:
        raise InputError(f"train.seq_len = {given.train.seq_len:,} is past the planner's limit of {_MOST_SEQ_LEN:,}.")
    if (given.model.context or math.inf) < (given.train.seq_len or 0):
        raise InputError(f"model.context = {given.model.context} is less than train.seq_len = {given.train.seq_len}.")
    hardware, (model, departures), layout = (
        hardware_for(given, calibration),
        spell_out_with_departures(given.model),
        given.layout,
    )
    fabric_hosts = given.fabric and (given.fabric.hosts or math.prod(given.fabric.shape or [0]))
    gpus = (
        given.cluster.gpus
        or (not layout.dp and fabric_hosts)
        or (layout.dp or layout.ep) * layout.tp * layout.pp * layout.cp
    )
    if given.train.teacher and not (model.vocab or given.data.tokenizer):  # the student takes its tokenizer
        model = model.model_copy(update={"vocab": teacher_shape(given.train.teacher).vocab})
    text, notes = _text_of(given, model)
    diloco = given.diloco
    if diloco.workers > 1 and not diloco.store:
        diloco = diloco.model_copy(update={"store": _NO_STORE})
    job = given.model_copy(update={"model": _exportable(model), "diloco": diloco})
    machine, train = with_own_speed(_machine(hardware, gpus), hardware, job), given.train
    resolved = resolve(job, text, machine, hardware.peak("bf16"))
    if resolved.layout.ranks < gpus > hardware.gpus_per_node and not (train.global_batch or layout.dp):
        # On several nodes a launcher fixes the ranks, and the batch then gives each a row.
        rows = min(gpus // (layout.tp * layout.pp * layout.cp), _MOST_CHOSEN_BATCH_TOKENS // resolved.train.seq_len)
        train = train.model_copy(update={"global_batch": max(rows, resolved.train.global_batch)})
        job = job.model_copy(update={"train": train})
        resolved = resolve(job, text, machine, hardware.peak("bf16"))
    if not (train.steps or train.tokens or train.epochs):  # then the length follows from the speed
        resolved = planned_job(job, text, machine, hardware, calibration)
    if model.hidden:
        resolved = resolved.model_copy(update={"shape": _true_shape(model, departures, resolved.shape)})
    grid = read_grid(Path(given.cluster.grid_hours)) if given.cluster.grid_hours else []
    return Prospect(resolved, hardware, resolved.layout.ranks if hardware.is_cpu else gpus, notes, grid)


def _machine(hardware: Hardware, gpus: int) -> Machine:
    memory_bytes, host_bytes = int(hardware.memory_bytes), int(hardware.node_memory_bytes(gpus))
    if hardware.is_cpu:
        return Machine("cpu", "cpu", cpu_threads(), memory_bytes, cpu_has_fast_bf16(), CPU_PROCESSES, False, host_bytes)
    devices = Devices(gpus, min(gpus, hardware.gpus_per_node), "GPUs")
    name, peaks = hardware.accelerator.name, hardware.accelerator.peak_flops_per_s
    fast_bf16 = "bf16" in peaks or "fp16" not in peaks
    return Machine("cuda", name, 1, memory_bytes, fast_bf16, devices, has_fp8(hardware), host_bytes)


def _exportable(model: ModelSpec) -> ModelSpec:
    """`resolve` refuses a shape that could not be exported, so it is given the nearest one that could."""
    if not model.hidden:
        return model
    try:
        family_of(complete_shape(model.model_copy(update={"vocab": 1, "context": 1})))
    except InputError:
        moe = model.moe and model.moe.model_copy(update={"router": "sigmoid", "shared_hidden": 0})
        return model.model_copy(update={"moe": moe, "qk_norm": True, "qkv_bias": False})
    return model


def _true_shape(model: ModelSpec, departures: Departures | None, resolved: Shape) -> Shape:
    shape = complete_shape(model.model_copy(update={"vocab": resolved.vocab, "context": resolved.context}))
    return Variant(**dict(shape), departures=departures) if departures else shape


def _text_of(job: Job, model: ModelSpec) -> tuple[Text, list[str]]:
    """A prepared folder is read. Other text is judged by the size of its files, and only if the plan depends on it."""
    train, data = job.train, job.data
    has_length, ample = (
        bool(train.steps or train.tokens),
        Text(_AMPLE_TEXT.train_tokens, model.vocab or _AMPLE_TEXT.tokenizer_vocab),
    )
    if has_length and model.hidden and model.vocab and train.seq_len and train.global_batch:
        return ample, []
    assumed_vocab = [f"model.vocab is taken as {ample.tokenizer_vocab:,}."] * (not model.vocab)
    if not data.sources or any(map(is_url, data.sources)):
        if not (has_length or ((train.max_hours or train.max_cost) and not train.epochs)):
            text = "text at a URL is not fetched for a plan" if data.sources else "the job names no text"
            raise InputError(f'The run has no length: {text}. Set train.tokens, as in tokens = "10B", or train.steps.')
        return ample, assumed_vocab
    from forerun.data import Prepared, SourceMissingError, Tokenizer
    from forerun.data.recipe import vocab_for
    from forerun.data.sources import list_sources
    from forerun.data.split import MAX_VALIDATION_BYTES

    if prepared := Prepared.named_by(data):
        return Text.of(prepared), []
    try:
        files = [file for source in list_sources(data.model_copy(update={"validation": []})) for file in source.files]
    except SourceMissingError:
        if not has_length:
            raise
        return ample, assumed_vocab
    text_bytes = sum(file.stored_bytes * _EXPANSION.get(Path(file.name).suffix.lower(), 1.0) for file in files)
    vocab = model.vocab or (Tokenizer.open(data.tokenizer).vocab_size if data.tokenizer else vocab_for(int(text_bytes)))
    # A small vocabulary cuts text finer.
    tokens = int(_TRAINED_SHARE * text_bytes / min(BYTES_PER_TOKEN, max(1.0, 0.55 * math.log2(vocab) - 3.3)))
    held_out_bytes = None if data.validation else int(min((1 - _TRAINED_SHARE) * text_bytes, MAX_VALIDATION_BYTES))
    note = f"The text is estimated at {tokens:,} tokens from its files' sizes. `forerun prepare` counts them."
    if has_length:  # a run may repeat its text, and a sample may stand for text that is yet to come
        return Text(max(tokens, 2 * (train.seq_len or 32) * (train.global_batch or 4)), vocab, held_out_bytes), []
    return Text(tokens, vocab, held_out_bytes), [note]
