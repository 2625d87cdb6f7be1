"""Choose what a job leaves unset, to suit its text and the machine.

The shape follows from a nominal speed, so one job on one machine gives one model. Only a length that is left unset,
and that the text does not limit, follows from a measured speed.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from forerun.counts import flops_per_token, params_active, state_bytes
from forerun.job.diloco_spec import Diloco, DilocoSpec
from forerun.job.errors import InputError
from forerun.job.layout import Layout, complete_layout
from forerun.job.machine import Machine
from forerun.job.resolved import Precision, ResolvedJob, ResolvedTrain
from forerun.job.schema import Job, TrainSpec
from forerun.job.shape import Shape
from forerun.workflow.shapes import layout_for, workable_shapes

if TYPE_CHECKING:
    from forerun.data import Prepared

_BUDGET_SECONDS = {"cpu": 150, "cuda": 1800}
_NOMINAL_FLOPS_PER_CPU_THREAD = 60e9
_NOMINAL_GPU_FLOPS = 150e12
# Repeating text is about as good as new text for four epochs (arXiv 2305.16264).
_MOST_EPOCHS = 4
_MIN_TOKENS_PER_PARAMETER = {"cpu": 1.5, "cuda": 10}
_MIN_BATCH_TOKENS = 128
_BYTES_PER_TOKEN = 4
_USUAL_INNER_STEPS, _FEWEST_ROUNDS = 100, 16


@dataclass(frozen=True)
class Text:
    train_tokens: int
    tokenizer_vocab: int
    held_out_bytes: int | None = None

    @classmethod
    def of(cls, prepared: "Prepared") -> "Text":
        manifest = prepared.manifest
        return cls(prepared.train_tokens, manifest["vocab_size"], manifest["accounting"]["validation_bytes"])


def precision_on(machine: Machine, train: TrainSpec) -> Precision:
    if train.precision != "auto":
        return train.precision
    return "bf16" if machine.fast_bf16 else "fp16" if machine.kind == "cuda" else "fp32"


def resolve(job: Job, text: Text, machine: Machine, flops_per_s: float) -> ResolvedJob:
    """`job.model` is spelled out. `flops_per_s` is what training should sustain. The planner chooses the rest."""
    job = job.model_copy(update={"train": job.train.model_copy(update={"optimizer": job.train.optimizer or "muon"})})
    train, precision = job.train, precision_on(machine, job.train)
    seq_len = train.seq_len or _choose_seq_len(job, text, machine)
    shape = _choose_shape(job, text, machine, seq_len)
    wanted_tokens = length_tokens(train, text)
    if wanted_tokens is None and not train.steps:
        affordable = _budget_seconds(job, machine) * flops_per_s
        wanted_tokens = min(_coarse(affordable / flops_per_token(shape, seq_len)), _most_tokens(job, text))
    global_batch = train.global_batch or _choose_batch(job, text, machine, seq_len, wanted_tokens)
    _check_text_fills_a_batch(text, seq_len, global_batch, chosen=not (train.seq_len or train.global_batch))
    shared = bool(job.diloco.store)
    # A length that is given in tokens counts those of all workers. One that is chosen fills this worker's budget.
    shared_tokens = math.ceil(tokens) if shared and (tokens := length_tokens(train, text)) else None
    step_tokens = global_batch * seq_len * (job.diloco.workers if shared_tokens else 1)
    steps = train.steps or max(1, math.ceil((wanted_tokens or 0) / step_tokens))
    validation_bytes = train.validation_bytes or _choose_validation_bytes(shape, machine)
    validation_bytes = max(16, min(validation_bytes, text.held_out_bytes or validation_bytes))
    validation_tokens = min(validation_bytes / _BYTES_PER_TOKEN, text.train_tokens / 20)
    chosen = {
        "seq_len": seq_len,
        "global_batch": global_batch,
        "lr": _choose_lr(job, shape, steps),
        "momentum": _choose_momentum(train, steps),
        "beta2": 0.95,
        "newton_schulz_steps": 5,
        "weight_decay": 0.1,
        "embedding_lr_factor": 1.0 if job.model.weights else 20.0,
        "warmup_steps": min(1000, steps // (10 if job.model.weights or train.optimizer == "adamw" else 50)),
        "balance_loss_weight": 1e-4 if shape.moe and shape.moe.balance == "bias" else 0.01,
        # A validated token costs a third of a trained one; together they may add a twentieth to the run.
        "validate_every": max(math.ceil(steps / 20), math.ceil(20 / 3 * validation_tokens / (global_batch * seq_len))),
    }
    layout = layout_for(job, shape, machine, global_batch)
    settings = chosen | train.model_dump(exclude_none=True, exclude={"tokens", "epochs"})
    micro_batch = min(train.micro_batch or global_batch, layout.rows_per_rank(global_batch))
    settled = ResolvedTrain.model_validate(
        settings
        | {"steps": steps, "validation_bytes": validation_bytes, "precision": precision, "micro_batch": micro_batch}
    )
    return ResolvedJob(
        shape=shape,
        weights=job.model.weights,
        data=job.data,
        train=settled,
        layout=layout,
        cluster=job.cluster,
        diloco=_settled_diloco(job.diloco, steps) if shared else None,
        shared_tokens=shared_tokens,
    )


def _settled_diloco(spec: DilocoSpec, steps: int) -> Diloco:
    inner_steps = spec.inner_steps or max(spec.fragments, min(_USUAL_INNER_STEPS, steps // _FEWEST_ROUNDS))
    if spec.fragments > inner_steps:
        raise InputError(f"diloco.fragments = {spec.fragments} is more than diloco.inner_steps = {inner_steps}.")
    # A snapshot is the size of eight deltas. Whoever synchronizes seldom has a slow link, and gets few of them.
    chosen = {"inner_steps": inner_steps, "snapshot_every": min(max(inner_steps // 5, 2), 20), "worker": "worker"}
    return Diloco.model_validate(chosen | spec.model_dump(exclude_none=True))


def _nominal_flops_per_s(machine: Machine) -> float:
    if machine.kind == "cuda":
        return _NOMINAL_GPU_FLOPS
    return _NOMINAL_FLOPS_PER_CPU_THREAD * machine.threads * (machine.devices.per_node if machine.devices.fixed else 1)


def _layout_alone(job: Job, machine: Machine) -> Layout:
    """Before the shape and the batch are known."""
    return complete_layout(job.layout, machine.devices, "none", job.train.global_batch)


def _budget_seconds(job: Job, machine: Machine) -> float:
    """Of one device's time."""
    devices = _layout_alone(job, machine).ranks if machine.kind == "cuda" else 1
    limits_hours = [job.train.max_hours * devices] if job.train.max_hours else []
    if job.train.max_cost and job.cluster.price_per_gpu_hour:
        limits_hours.append(job.train.max_cost / job.cluster.price_per_gpu_hour)
    # The margin lets the learning rate finish its decay before the limit.
    return 0.75 * 3600 * min(limits_hours) if limits_hours else _BUDGET_SECONDS[machine.kind]


def length_tokens(train: TrainSpec, text: Text) -> float | None:
    return train.epochs * text.train_tokens if train.epochs else train.tokens


def _most_tokens(job: Job, text: Text) -> int:
    return text.train_tokens * (1 if job.model.weights else _MOST_EPOCHS)


def _power_of_two(value: float) -> int:
    return 1 << max(0, int(value).bit_length() - 1)


def _coarse(value: float) -> float:
    """In steps of a fifth or so, which hides most noise in a measurement."""
    return float(2 ** (round(4 * math.log2(value)) / 4))


def _choose_seq_len(job: Job, text: Text, machine: Machine) -> int:
    usual = 256 if machine.kind == "cpu" else 2048
    fits_text = max(32, _power_of_two(text.train_tokens / (job.train.global_batch or 256)))
    return min(usual, fits_text, job.model.context or usual)


def _choose_shape(job: Job, text: Text, machine: Machine, seq_len: int) -> Shape:
    """The largest that gets enough tokens for its size, and whose state leaves half the memory free."""
    train = job.train
    given_tokens = length_tokens(train, text)
    if train.steps:
        given_tokens = train.steps * seq_len * (train.global_batch or (8 if machine.kind == "cpu" else 32))

    def suits(shape: Shape) -> bool:
        affordable = _budget_seconds(job, machine) * _nominal_flops_per_s(machine) / flops_per_token(shape, seq_len)
        tokens = min(given_tokens or affordable, _most_tokens(job, text))
        fits = state_bytes(shape, train.optimizer) < machine.free_memory_bytes / 2
        return fits and tokens >= _MIN_TOKENS_PER_PARAMETER[machine.kind] * params_active(shape)

    shapes = workable_shapes(job, machine, text.tokenizer_vocab, seq_len)
    return next(filter(suits, reversed(shapes)), shapes[0])


def _choose_batch(job: Job, text: Text, machine: Machine, seq_len: int, wanted_tokens: float | None) -> int:
    """Tokens a batch grow with the square root of the run's tokens."""
    train, least = job.train, 2048 if machine.kind == "cpu" else 16384
    # With steps given, batch = 2 x sqrt(steps x batch) solves to 4 x steps.
    batch_tokens = 4 * train.steps if train.steps and machine.kind == "cuda" else 2 * math.sqrt(wanted_tokens or 0)
    batch_tokens = min(max(batch_tokens, least), 2**22, max(text.train_tokens / 16, _MIN_BATCH_TOKENS))
    # Each data-parallel rank needs a row. Only GPUs that no one asked for can be left idle instead.
    least_rows = _layout_alone(job, machine).dp if job.layout.dp or machine.devices.fixed else job.layout.ep
    return max(_power_of_two(batch_tokens / seq_len), least_rows)


def _check_text_fills_a_batch(text: Text, seq_len: int, global_batch: int, chosen: bool) -> None:
    if text.train_tokens < seq_len * global_batch:
        fix = "Add text" if chosen else "Add text, or lower train.global_batch or train.seq_len"
        raise InputError(
            f"The training text has {text.train_tokens:,} tokens, too few for one batch of {global_batch:,} x "
            f"{seq_len:,}. {fix}."
        )


def _choose_lr(job: Job, shape: Shape, steps: int) -> float:
    """Tuned at width 128 and a few hundred steps, and lowered for wider models and longer runs."""
    if job.model.weights:
        return 1e-4 if shape.hidden <= 1024 else 3e-5
    tuned = 0.018 if job.train.optimizer == "muon" else 0.004
    return float(f"{tuned * (128 / max(shape.hidden, 128)) ** 0.5 * (150 / max(steps, 150)) ** 0.3:.2g}")


def _choose_momentum(train: TrainSpec, steps: int) -> float:
    """A short run changes too quickly for a long memory."""
    return round(min(max(1 - 2.4 / math.sqrt(steps), 0.8), 0.95), 2) if train.optimizer == "muon" else 0.9


def _choose_validation_bytes(shape: Shape, machine: Machine) -> int:
    """What a quarter of a minute scores, within bounds."""
    tokens = 15 * _nominal_flops_per_s(machine) / (2 * params_active(shape))
    return min(max(_power_of_two(tokens * _BYTES_PER_TOKEN), 2**15), 2**23)
