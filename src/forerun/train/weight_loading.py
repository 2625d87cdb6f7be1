"""Give a rank its weights: new, pretrained or from a checkpoint."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.core.hub import weights_folder
from forerun.data import SequenceSampler
from forerun.model.hf import PretrainedWeights
from forerun.model.lora_continuation import load_earlier_adapter
from forerun.model.peft_adapter import read_adapter
from forerun.model.tensor_files import Part, StoredParts
from forerun.parallel.parallelize import ParallelModel
from forerun.runs.checkpoints import checkpoint_folder
from forerun.runs.events import Emit
from forerun.runs.folder import RunFolder, WeightsReference
from forerun.runs.lora_model import LoraModel
from forerun.runs.weights_reference import find_location, initial_fingerprint, validate_location
from forerun.train.objectives.base import TrainingStart
from forerun.train.optim.updater import LOSS_SCALE_PART
from forerun.train.scoring import TokenSequence
from forerun.train.train_state import TrainState
from forerun.train.upcoming_rows import UpcomingRows
from forerun.train.validation import Validation
from forerun.train.worker_config import WorkerConfig


def load_weights(
    train_state: TrainState, worker_config: WorkerConfig, sampler: SequenceSampler, validation: Validation, emit: Emit
) -> int | None:
    """Returns the last step that the objective is prepared for, if the time limit cut its preparation short."""
    job, run, model = worker_config.job, RunFolder(worker_config.run), train_state.model

    @cache
    def load_initial() -> None:
        reference = run.identity().weights
        # The first attempt has only just taken the fingerprint.
        if job.weights and reference and worker_config.attempt and model.mesh.rank == 0:
            validate_location(run, reference, job.weights)
        pretrained = PretrainedWeights(job.shape, weights_folder(job.weights)) if job.weights else None
        model.load_weights(job.train.seed, pretrained.load if pretrained else None)
        if adapter := run.identity().adapter:
            _load_initial_adapter(model, run, adapter, weights_folder(job.weights or ""))

    def initial_log_probs(sequences: Sequence[TokenSequence]) -> NDArray[np.float64]:
        load_initial()
        log_probs = validation.scorer.log_probs(sequences, lambda *_: True)
        assert log_probs is not None
        return log_probs

    rows = UpcomingRows(worker_config, sampler, model.mesh)
    identity = run.identity()
    model_fingerprint = initial_fingerprint(identity.weights_fingerprint, identity.adapter)
    fingerprint = f"{model_fingerprint} {job.shape.model_dump_json(exclude_none=True)}"
    train_state.forward_pass.objective.before_training(
        TrainingStart(run, fingerprint, rows, rows.count, validation.paired_sequences(), initial_log_probs, emit)
    )

    comes_from_store = worker_config.diloco and not worker_config.diloco.has_first_weights
    if model.frozen or not (worker_config.resume_step or comes_from_store):
        load_initial()
    if worker_config.resume_step:
        stored = StoredParts(checkpoint_folder(run, worker_config.resume_step))
        # A run may turn to FP16 when it resumes, and its loss scale then starts afresh.
        stored.load(
            {name: part for name, part in train_state.parts().items() if name != LOSS_SCALE_PART or stored.holds(name)}
        )
        _round_wider_weights(model, stored)
        model.weights_changed()
    return rows.last_step


def _load_initial_adapter(model: ParallelModel, run: RunFolder, reference: WeightsReference, base: Path) -> None:
    """It is part of the initial model, and so of DPO's reference."""
    location = find_location(run, reference)
    validate_location(run, reference, location)
    earlier = LoraModel.read(Path(location)).shape
    load_earlier_adapter(model.parts(), model.shape, earlier, read_adapter(earlier, Path(location), base))
    model.weights_changed()


def _round_wider_weights(model: ParallelModel, stored: StoredParts) -> None:
    """A run may turn to BF16 state. Rounding to the nearest would undo most of a fine-tune's small changes."""
    for param in model.params:
        if param.box.values and stored.dtypes[param.weight.name].itemsize > param.state_dtype.itemsize:
            wide = torch.empty(param.box.size, device=model.mesh.device)
            stored.load({param.weight.name: Part(wide, param.box)})
            narrow = torch.empty_like(wide, dtype=param.state_dtype)
            model.rounding.copy_(narrow, wide, param, "checkpoint")
            param.value.copy_(narrow)
