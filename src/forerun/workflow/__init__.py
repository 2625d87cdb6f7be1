"""Forerun's Python API: a function for each command. Heavy packages are imported only by the calls that need them."""

from forerun.job.errors import InputError, RunFailedError, StoppedBySignalError
from forerun.runs.listener import Listener
from forerun.workflow.commands import evaluate, export, generate, init, prepare, report, train

__all__ = [
    "InputError",
    "Listener",
    "RunFailedError",
    "StoppedBySignalError",
    "evaluate",
    "export",
    "generate",
    "init",
    "prepare",
    "report",
    "train",
]
