"""A run's time by phase, inside and outside steps, under the names that the trainer logs."""

import math
from typing import NamedTuple

from forerun.arch import params_active, params_total, params_trainable
from forerun.arch.objectives import objective_of
from forerun.job.resolved import ResolvedJob
from forerun.plan.calibration.record import RunCalibration
from forerun.plan.checkpoints import checkpoint_size_bytes, save_interval_steps
from forerun.plan.failures import FailureModel
from forerun.plan.hardware import Hardware
from forerun.plan.step.timing import StepSeconds

STEP_PHASES = ("data", "forward_backward", "communication", "offload", "optimizer")
DELTA_BYTES = {"none": 4.0, "int8": 1.016, "int4": 0.516}  # per parameter, including scales
BYTES_PER_TOKEN = 4.0
# BLOOM's 48 nodes wrote 2.3 TB in 40 s. The ceiling is assumed, and so are the rest.
_NODE_STORAGE_GBPS, _MOST_STORAGE_GBPS = 8 * 2300 / 40 / 48, 8000.0
SITE_LINK_GBPS = 10.0
_START_SECONDS = {"cpu": 4.0, "gpu": 30.0}
_COMPILE_SECONDS, _JOIN_SECONDS_PER_DOUBLING = 60.0, 3.0
_INITIAL_VALUES_PER_S = 1e8
_OUTER_STEP_PASSES = 30  # bytes of host memory traffic per parameter, besides the deltas
_BOOKKEEPING_SECONDS = 1e-3  # a step's batch and log line, which a GPU does not wait for
_SAMPLE_TOKENS, _MOST_SAMPLE_SECONDS = 64, 60
_LAYER_SECONDS, _RESTORED_READS = 6e-4, 6  # per generated token: a block's calls, and dequantizing
_FILE_SECONDS, _DRAIN_SECONDS = 0.02, 0.5  # the second until the devices are idle, and busy again


class CheckpointTiming(NamedTuple):
    stall_seconds: float
    write_seconds: float
    every_seconds: float
    every_steps: int
    midway: int  # the number of checkpoints before the final one


def storage_gbps(job: ResolvedJob, hardware: Hardware) -> float:
    ranks_per_node = hardware.gpus_per_node if hardware.is_cpu else min(hardware.gpus_per_node, 8)
    nodes = math.ceil(job.layout.ranks / ranks_per_node)
    return job.cluster.storage_gbps or min(nodes * _NODE_STORAGE_GBPS, _MOST_STORAGE_GBPS)


def step_items(job: ResolvedJob, hardware: Hardware, step: StepSeconds) -> dict[str, float]:
    """Add data loading to the step's breakdown. Each rank reads its own sequences, and a GPU's host prefetches."""
    train, layout = job.train, job.layout
    size_bytes = train.global_batch * train.seq_len * (2 if job.shape.vocab <= 2**16 else 4) * layout.ranks / layout.dp
    reading = 8e-9 * size_bytes / storage_gbps(job, hardware) + _BOOKKEEPING_SECONDS
    return {"data": reading if hardware.is_cpu else max(0.0, reading - sum(step))} | step._asdict()


def _validations(job: ResolvedJob) -> int:
    train = job.train
    return 1 + (math.ceil(train.steps / train.validate_every) if train.validate_every else 1)


def validation_share(job: ResolvedJob) -> float:
    """Return validation work as a share of training work. A forward pass costs a third of a step."""
    train = job.train
    validated_tokens = _validations(job) * train.validation_bytes / BYTES_PER_TOKEN
    return validated_tokens / 3 / (train.steps * train.global_batch * train.seq_len)


def phase_of(item: str, job: ResolvedJob, hardware: Hardware) -> str:
    # On a GPU, FSDP's collectives have streams of their own, and the wait for them is not told apart.
    if item == "dp" and job.layout.shards > 1 and not hardware.is_cpu:
        return "forward_backward"
    if item in ("tp", "cp", "ep", "pp", "dp", "bubble", "jitter"):
        return "communication"
    return item if item in STEP_PHASES else "forward_backward"


def checkpoint_seconds(
    job: ResolvedJob, hardware: Hardware, copies: bool, run: RunCalibration | None
) -> tuple[float, float]:
    """Return the pause and the write time. With `copies`, the host has the memory to write from a copy."""
    size_bytes = checkpoint_size_bytes(job)
    factor = run.factors.get("checkpoint", 1.0) if run else 1.0
    write = factor * (_FILE_SECONDS + 8e-9 * size_bytes / storage_gbps(job, hardware))
    rate = hardware.host_link_bytes_per_s if job.layout.offload == "none" else hardware.host_bytes_per_s / 2
    copy = size_bytes / (1 if hardware.is_cpu else job.layout.ranks) / rate + _DRAIN_SECONDS * (not hardware.is_cpu)
    return min(copy, write) if copies else write, write


def saving(job: ResolvedJob, hazard: FailureModel, every: int | str, step_seconds: float) -> CheckpointTiming:
    every_steps = save_interval_steps(job, every, step_seconds)
    midway = (job.train.steps - 1) // every_steps
    return CheckpointTiming(hazard.stall_seconds, hazard.write_seconds, every_steps * step_seconds, every_steps, midway)


def sync_seconds(job: ResolvedJob, hardware: Hardware) -> tuple[float, float]:
    """Return the seconds of one DiLoCo round: on the link to the store, and on the host."""
    if job.diloco is None:
        return 0.0, 0.0
    parameters, workers = params_trainable(job.shape), job.diloco.workers
    delta_bytes = DELTA_BYTES[job.diloco.compression] * parameters
    link = 8e-9 * delta_bytes * workers / (job.cluster.site_link_gbps or SITE_LINK_GBPS)
    host = parameters * (
        (_OUTER_STEP_PASSES + 8 * workers) / hardware.host_bytes_per_s + 8 / hardware.host_link_bytes_per_s
    )
    return link + _FILE_SECONDS * (2 + workers), host


def outside_steps(
    job: ResolvedJob, hardware: Hardware, phases: dict[str, float], saves: CheckpointTiming, run: RunCalibration | None
) -> dict[str, float]:
    """Return the whole run's seconds outside steps, by phase. `phases` holds the seconds of one step."""
    train, layout, parameters = job.train, job.layout, params_total(job.shape)
    node_bytes_per_s = (
        min(storage_gbps(job, hardware), _NODE_STORAGE_GBPS * 4) / 8e-9
        if job.cluster.storage_gbps
        else _NODE_STORAGE_GBPS / 8e-9
    )
    start_up = _START_SECONDS["cpu" if hardware.is_cpu else "gpu"]
    start_up += _JOIN_SECONDS_PER_DOUBLING * math.log2(layout.ranks)
    start_up += parameters / (layout.shards * layout.tp * layout.pp) / _INITIAL_VALUES_PER_S
    compiles = not hardware.is_cpu if train.compile is None else train.compile

    validated_bytes = min(train.validation_bytes, (run and run.held_out_bytes) or math.inf)
    validated_rows = validated_bytes / (run.bytes_per_token if run else BYTES_PER_TOKEN) / train.seq_len
    own = job.trainer == "forerun"
    passes = 2 if job.shape.lora else 3  # of a step, in units of a forward pass
    row_seconds = phases["forward_backward"] / passes / layout.rows_per_rank(train.global_batch)
    row_seconds *= layout.pp  # validation sequences go through a pipeline one stage at a time
    validations = _validations(job) if own else 0  # launch files do not validate

    is_quantized, sync = job.shape.lora and job.shape.lora.quantize, 0.0
    if diloco := job.diloco:
        link, host = sync_seconds(job, hardware)
        hidden = diloco.inner_steps * sum(phases.values()) if diloco.fragments > 1 else 0.0
        sync = math.ceil(train.steps / diloco.inner_steps) * (host + max(0.0, link - hidden))
    seconds = {
        "start_up": start_up,
        "warm_up": _COMPILE_SECONDS * compiles,
        "validation": validations * row_seconds * max(1.0, validated_rows / layout.dp),
        "sync": sync,
        "export": own * (_FILE_SECONDS + 8 * parameters / node_bytes_per_s),
    }
    if own and not layout.splits_weights and layout.cp == 1:
        # Each token reads the weights once, in eager mode.
        weight_bytes = params_active(job.shape) * train.value_bytes * (_RESTORED_READS if is_quantized else 1)
        token_seconds = weight_bytes / (hardware.accelerator.memory_bw_gb_s * 1e9) + job.shape.layers * _LAYER_SECONDS
        seconds["samples"] = (1 + bool(job.weights)) * min(_MOST_SAMPLE_SECONDS, _SAMPLE_TOKENS * token_seconds)
    if objective_of(train).scores_reference:
        rows = min(train.steps * train.global_batch, (job.epoch_tokens or math.inf) / train.seq_len)
        # A DiLoCo worker may be given any part of the dataset.
        rows = job.epoch_tokens / train.seq_len if job.diloco and job.epoch_tokens else rows
        seconds["reference"] = row_seconds * rows / layout.dp
    if run:
        seconds = {phase: value * run.factors.get(phase, 1.0) for phase, value in seconds.items()} | run.fixed_seconds
    stall = max(saves.stall_seconds, saves.write_seconds - saves.every_seconds)
    return seconds | {"checkpoint": saves.midway * stall + saves.write_seconds}
