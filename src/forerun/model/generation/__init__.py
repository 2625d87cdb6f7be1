"""The generator, which serves chats, predictions, evaluation and the samples of a run."""

from forerun.model.generation.generator import generate
from forerun.model.generation.sampling import Sampling
from forerun.model.generation.sequences import Completion, FinishReason

__all__ = ["Completion", "FinishReason", "Sampling", "generate"]
