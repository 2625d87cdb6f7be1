"""Give a rank its weights: new, pretrained or from a checkpoint."""

from forerun.core.hub import weights_folder
from forerun.data import SequenceSampler
from forerun.model.hf import import_weights
from forerun.model.initialization import initialize
from forerun.model.tensor_files import StoredParts
from forerun.runs.checkpoints import checkpoint_folder
from forerun.runs.events import Emit
from forerun.runs.folder import RunFolder
from forerun.train.optim.updater import LOSS_SCALE_PART
from forerun.train.train_state import TrainState
from forerun.train.validation import Validation
from forerun.train.worker_config import WorkerConfig


def load_weights(
    train_state: TrainState, worker_config: WorkerConfig, sampler: SequenceSampler, validation: Validation, emit: Emit
) -> None:
    job = worker_config.job
    if worker_config.resume_step:
        stored = StoredParts(checkpoint_folder(RunFolder(worker_config.run), worker_config.resume_step))
        # A run may turn to FP16 when it resumes, and its loss scale then starts afresh.
        stored.load(
            {name: part for name, part in train_state.parts().items() if name != LOSS_SCALE_PART or stored.holds(name)}
        )
    elif worker_config.diloco and not worker_config.diloco.has_first_weights:
        return  # they come from the store
    elif job.weights:
        import_weights(job.shape, train_state.model.parts(), weights_folder(job.weights))
    else:
        initialize(job.shape, train_state.model.parts(), job.train.seed)
    train_state.model.weights_changed()
