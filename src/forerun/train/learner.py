"""Build what takes steps from a job: the model on its device, its stepper and its updater."""

from dataclasses import dataclass

import torch

from forerun.job.resolved import ResolvedJob
from forerun.model.decoder import Decoder, empty_decoder
from forerun.parallel.recompute import apply_recompute
from forerun.train.device import DTYPES, keep_freed_memory
from forerun.train.stepper import AccumulatingStepper, NextToken
from forerun.train.updater import Updater


@dataclass(frozen=True)
class Learner:
    model: Decoder
    stepper: AccumulatingStepper
    updater: Updater
    compiled: bool


def build_learner(job: ResolvedJob, device: torch.device) -> Learner:
    """The weights are left for the caller to initialise, import or restore."""
    if device.type == "cpu":
        keep_freed_memory()
    model = empty_decoder(job.shape, device, DTYPES[job.train.precision])
    apply_recompute(model, job.layout.recompute)
    compiled = device.type == "cuda" if job.train.compile is None else job.train.compile
    if compiled:
        # Block by block: like blocks share one compilation, so depth adds no compile time.
        for block in model.layers.values():
            block.compile(dynamic=False)
    stepper = AccumulatingStepper(NextToken(model, job.train, compiled), job.train.micro_batch)
    return Learner(model, stepper, Updater(model, job.train), compiled)
