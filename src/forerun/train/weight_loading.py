"""Give a rank its weights: new, pretrained or from a checkpoint."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from forerun.core.errors import InputError
from forerun.core.hub import weights_folder
from forerun.core.weights_checksum import fingerprint_weights
from forerun.data import SequenceSampler
from forerun.model.hf import PretrainedWeights
from forerun.model.tensor_files import StoredParts
from forerun.runs.checkpoints import checkpoint_folder
from forerun.runs.events import Emit
from forerun.runs.folder import RunFolder
from forerun.train.objectives.base import TrainingStart
from forerun.train.optim.updater import LOSS_SCALE_PART
from forerun.train.scoring import TokenSequence
from forerun.train.train_state import TrainState
from forerun.train.validation import Validation
from forerun.train.worker_config import WorkerConfig

_BATCHES_IN_A_GROUP = 16  # enough for sequences of similar length to be scored together


def check_initial_weights(run: RunFolder, name: str) -> None:
    """LoRA and DPO need the weights that the run started from again later, so their content must be the same."""
    try:
        is_same = fingerprint_weights(name) == run.identity().weights_fingerprint
    except InputError as error:
        raise InputError(
            f"{error} {run.path} needs the model that it started from. If that has moved, add "
            "--set model.weights=ITS/NEW/PLACE."
        ) from error
    if not is_same:
        raise InputError(
            f"{name} has changed since {run.path} started from it, and the checkpoints do not hold those "
            "weights. Restore them, or add --set model.weights=A/COPY/OF/THEM."
        )


def load_weights(
    train_state: TrainState, worker_config: WorkerConfig, sampler: SequenceSampler, validation: Validation, emit: Emit
) -> None:
    job, run, model = worker_config.job, RunFolder(worker_config.run), train_state.model

    @cache
    def load_initial() -> None:
        if job.weights and worker_config.resume_step and model.mesh.rank == 0:
            check_initial_weights(run, job.weights)
        pretrained = PretrainedWeights(job.shape, weights_folder(job.weights)) if job.weights else None
        model.load_weights(job.train.seed, pretrained.load if pretrained else None)

    def initial_log_probs(sequences: Sequence[TokenSequence]) -> NDArray[np.float64]:
        load_initial()
        log_probs = validation.scorer.log_probs(sequences, lambda *_: True)
        assert log_probs is not None
        return log_probs

    first, end = worker_config.progress.next_row, _end_row(worker_config)
    read = sampler.rows
    if job.diloco or end - first >= sampler.sequences_per_epoch:
        first, end, read = 0, sampler.sequences_per_epoch, sampler.unshuffled_rows
    group = _BATCHES_IN_A_GROUP * job.layout.dp * job.train.micro_batch
    rows = (read(start, min(group, end - start)) for start in range(first, end, group))
    fingerprint = f"{run.identity().weights_fingerprint} {job.shape.model_dump_json(exclude_none=True)}"
    train_state.forward_pass.objective.before_training(
        TrainingStart(run, fingerprint, rows, end - first, validation.paired_sequences(), initial_log_probs, emit)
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
        model.weights_changed()


def _end_row(worker_config: WorkerConfig) -> int:
    train = worker_config.job.train
    return worker_config.progress.next_row + max(0, train.steps - worker_config.resume_step) * train.global_batch
