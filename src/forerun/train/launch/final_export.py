"""Write RUN/model and RUN/adapter, preserving other files in them and a symlink to another folder."""

import filecmp
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from forerun.core.files import folder_written_whole
from forerun.core.hub import weights_folder
from forerun.core.weights_checksum import has_checksum
from forerun.data import Tokenizer
from forerun.job.resolved import ResolvedJob
from forerun.model.hf import PretrainedWeights, export_weights
from forerun.model.lora import Read, merged
from forerun.model.peft_adapter import write_adapter
from forerun.model.tensor_files import StoredParts
from forerun.runs.checkpoints import checkpoint_folder
from forerun.runs.folder import RunFolder
from forerun.runs.listener import Listener
from forerun.train.weight_loading import check_initial_weights


def export_run(run: RunFolder, job: ResolvedJob, tokenizer: Tokenizer, step: int, listener: Listener) -> None:
    """Export from the checkpoint one tensor at a time, whatever layout wrote it."""
    read: Read = StoredParts(checkpoint_folder(run, step)).whole
    if job.shape.lora and job.weights:
        check_initial_weights(run, job.weights)
        base = weights_folder(job.weights)
        with _updated(run.adapter, run, listener) as folder:
            write_adapter(job.shape, read, folder, base, job.weights)
            tokenizer.save(folder)
        read = merged(job.shape, PretrainedWeights(job.shape, base).whole, read)
    with _updated(run.model, run, listener) as folder:
        export_weights(job.shape, read, folder, tokenizer.token_ids)
        tokenizer.save(folder)
    run.update_identity(exported_step=step)


@contextmanager
def _updated(destination: Path, run: RunFolder, listener: Listener) -> Iterator[Path]:
    destination = destination.resolve()
    new = destination / ".forerun-export" if destination.exists() else destination
    with folder_written_whole(new) as folder:
        yield folder
    if new != destination:
        for path in sorted(new.iterdir()):
            _replace(destination / path.name, path, run.identity().exported_step is not None, listener)
        new.rmdir()


def _replace(old: Path, new: Path, has_exported: bool, listener: Listener) -> None:
    """Only the weights change between exports of a run, so any other difference is a user's edit."""
    if old.exists() and not ((has_exported and has_checksum(old)) or filecmp.cmp(old, new, shallow=False)):
        aside = next(path for n in count(1) if not (path := old.with_name(f"{old.name}.before-{n}")).exists())
        listener.say(f"{old} may contain your changes, so it was kept as {old.rename(aside).name}.")
    new.replace(old)
