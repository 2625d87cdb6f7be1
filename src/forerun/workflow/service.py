"""The entry points that take a trained model into service."""

from pathlib import Path

from forerun.job.failures import explained_failures
from forerun.runs.listener import Listener
from forerun.workflow.commands import AnyPath

_SILENT = Listener()


@explained_failures()
def export(model: AnyPath, out: AnyPath, listener: Listener = _SILENT) -> Path:
    import torch

    from forerun.release.loading import open_model

    open_model(str(model), listener, torch.device("cpu")).export(Path(out))
    return Path(out)
