"""Time a step and read its figures without making the host wait for the device."""

import math
import time
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.counts import flops_per_token
from forerun.job.resolved import ResolvedJob
from forerun.runs.metrics import StepRecord
from forerun.train.batches import Batch
from forerun.train.stepper import Outcome
from forerun.train.updater import Update

_EXPERT_LOAD_RECORDS = 100


class Mark:
    """The moment at which the device reaches this point of its work."""

    def __init__(self, device: torch.device) -> None:
        self._host_seconds = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def seconds_since(self, earlier: "Mark") -> float:
        if self._event is None:
            return self._host_seconds - earlier._host_seconds
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1e3  # type: ignore[union-attr]


@dataclass(frozen=True)
class StepInFlight:
    step: int
    lr: float
    target_tokens: int
    masked_flops: int
    values: Tensor  # on the host, and valid once the last mark is reached
    spans: list[tuple[str, Mark, Mark]]


class Readings:
    def __init__(self, job: ResolvedJob, device: torch.device, attempt: int) -> None:
        self._job, self._device, self._attempt = job, device, attempt
        self._flops_per_token = flops_per_token(job.shape, job.train.seq_len)
        self.restart()

    def restart(self) -> None:
        """After a pause, which belongs to no step."""
        self._last = Mark(self._device)
        self._spans: list[tuple[str, Mark, Mark]] = []

    def lap(self, phase: str) -> None:
        now = Mark(self._device)
        self._spans.append((phase, self._last, now))
        self._last = now

    def send(self, step: int, batch: Batch, outcome: Outcome, update: Update) -> StepInFlight:
        figures = (update.finite, outcome.loss, update.grad_norm, outcome.balance_loss, outcome.counts_le)
        values = torch.cat([figure.double().flatten() for figure in figures]).to("cpu", non_blocking=True)
        self.lap("optimizer")
        spans, self._spans = self._spans, []
        return StepInFlight(step, update.lr, batch.target_tokens, batch.masked_flops, values, spans)

    def receive(self, sent: StepInFlight) -> StepRecord:
        phase_seconds: dict[str, float] = {}
        for phase, start, end in sent.spans:
            phase_seconds[phase] = phase_seconds.get(phase, 0.0) + end.seconds_since(start)
        step_seconds = sum(phase_seconds.values())
        finite, loss, grad_norm, balance_loss = (x if math.isfinite(x) else None for x in sent.values[:4].tolist())
        record = StepRecord(
            step=sent.step,
            loss=loss,
            lr=sent.lr,
            grad_norm=grad_norm,
            skipped=not finite,
            tokens=sent.target_tokens,
            tokens_per_s=round(sent.target_tokens / step_seconds, 1),
            step_seconds=round(step_seconds, 6),
            phase_seconds={phase: round(seconds, 6) for phase, seconds in phase_seconds.items()},
            flops=self._flops_per_token * sent.target_tokens,
            masked_flops=sent.masked_flops,
            attempt=self._attempt,
        )
        if moe := self._job.shape.moe:
            counts_le, steps = sent.values[4:].view(-1, moe.experts), self._job.train.steps
            record.balance_loss = balance_loss
            record.expert_imbalance = float((counts_le.amax(1) / counts_le.mean(1)).max())
            if sent.step in (1, steps) or sent.step % math.ceil(steps / _EXPERT_LOAD_RECORDS) == 0:
                record.expert_load = counts_le.long().tolist()
        return record
