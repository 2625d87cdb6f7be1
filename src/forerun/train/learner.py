"""Build what takes steps from a job: this rank's share of the model, its stepper and its updater."""

from dataclasses import dataclass

from forerun.job.resolved import ResolvedJob
from forerun.model.initial import initialise
from forerun.model.stored import Part
from forerun.parallel.laid_out import LaidOutModel
from forerun.parallel.mesh import Mesh
from forerun.train.device import keep_freed_memory
from forerun.train.loss_scale import LossScale
from forerun.train.objective import NextToken
from forerun.train.stepper import AccumulatingStepper, Stepper
from forerun.train.updater import Updater


@dataclass(frozen=True)
class Learner:
    model: LaidOutModel
    objective: NextToken
    stepper: Stepper
    updater: Updater

    def parts(self, primary_only: bool = False) -> dict[str, Part]:
        """All that a checkpoint holds."""
        return self.model.parts(primary_only) | self.updater.parts(primary_only)

    def initialise(self, seed: int) -> None:
        initialise(self.model.shape, self.model.parts(), seed)
        self.model.weights_changed()


def build_learner(job: ResolvedJob, mesh: Mesh) -> Learner:
    """The weights are left for the caller to initialise, import or restore."""
    if mesh.device.type == "cpu":
        # Kept in the heap, the weights that FSDP gathers and frees would fragment it to the size of the whole model.
        keep_freed_memory(up_to_bytes=2**22 if job.layout.shards > 1 else 2**27)
    compiled = mesh.device.type == "cuda" if job.train.compile is None else job.train.compile
    model = LaidOutModel(job, mesh, compiled)
    loss_scale = LossScale(job.train, mesh.device)
    objective = NextToken(model, job.train, loss_scale)
    stepper: Stepper = AccumulatingStepper(model, objective, job.train.micro_batch)
    if job.layout.pp > 1:
        from forerun.train.pipeline import PipelinedStepper

        stepper = PipelinedStepper(model, objective, job)
    return Learner(model, objective, stepper, Updater(model, job.train, loss_scale))
