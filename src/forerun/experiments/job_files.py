"""The job files of a forecast: the job itself, the recommended one and the best size."""

from typing import Any

import tomli_w

from forerun.core.files import write_generated
from forerun.core.weights_checksum import fingerprint_weights
from forerun.experiments.experiment import Experiment
from forerun.experiments.target import Target
from forerun.job.load import validate_job
from forerun.job.schema import Job
from forerun.job.traits import with_relative_paths, without_secrets
from forerun.plan.forecast.job_size import flops_of, size_of, tokens_of
from forerun.plan.forecast.scaling_law import Prediction
from forerun.runs.forecast import ExpectedLoss, compared_settings


class JobFiles:
    """Writes each job that has a forecast, and keeps what `train --forecast` needs of it."""

    def __init__(self, experiment: Experiment, weights: str | None) -> None:
        self._folder = experiment.path
        self._weights = weights and fingerprint_weights(weights)
        self.expected: dict[str, Any] = {}

    def write(self, name: str, target: Target, predicted: Prediction) -> dict[str, Any]:
        job = target.job
        path = self._folder / f"{name}.toml"
        interval = (predicted.low, predicted.high)
        keys = without_secrets(target.variant.job).model_dump(mode="json", exclude_unset=True, exclude_none=True)
        write_generated(path, tomli_w.dumps(with_relative_paths(Job, keys, self._folder)), "forecast")
        settings = compared_settings(
            validate_job(job.table(), "the job"), target.variant.prepared.fingerprint, self._weights
        )
        expected = ExpectedLoss(
            val_loss=predicted.loss, val_loss_range=interval, reliable=not predicted.doubts, settings=settings
        )
        self.expected[path.name] = expected.model_dump(mode="json")
        return {
            "val_loss": predicted.loss,
            "val_loss_range": list(interval),
            "reliable": not predicted.doubts,
            "doubts": predicted.doubts,
            "job": str(path),
            "hidden": job.shape.hidden,
            "params": size_of(job).params,
            "tokens": tokens_of(job),
            "flops": flops_of(job),
            "lr": job.train.lr,
            "global_batch": job.train.global_batch,
            "seconds": 86400 * target.plan.days,
            "cost": target.plan.cost,
        }
