"""Export the checkpoints that a job names as RUN@STEP, since their run may prune them while they are still needed."""

from pathlib import Path

import xxhash

from forerun.core.files import folder_written_whole
from forerun.core.hub import run_and_step
from forerun.inference.stored_model import find_unquantized
from forerun.job.schema import Job
from forerun.runs.listener import Listener


def with_exported_checkpoints(job: Job, folder: Path, may_reuse: bool, listener: Listener) -> Job:
    def exported(name: str | None) -> str | None:
        if name is None or not run_and_step(name):
            return name
        copy = (folder / f"{xxhash.xxh32_hexdigest(name.encode())}-{Path(name).name}").absolute()
        if not (may_reuse and copy.exists()):
            model = find_unquantized(name, listener)
            listener.stage(f"Exporting {Path(name).name}")
            with folder_written_whole(copy) as written:
                model.save(written)
        return str(copy)

    if (weights := exported(job.model.weights)) != job.model.weights:
        job = job.model_copy(update={"model": job.model.model_copy(update={"weights": weights})})
    if (teacher := exported(job.train.teacher)) != job.train.teacher:
        job = job.model_copy(update={"train": job.train.model_copy(update={"teacher": teacher})})
    return job
