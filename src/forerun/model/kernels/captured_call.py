"""A function's kernels as a CUDA graph."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch

Outputs = TypeVar("Outputs")


class CapturedCall(Generic[Outputs]):
    """Capturing runs no kernel. Each replay writes to the same `outputs`."""

    def __init__(self, function: Callable[[], Outputs], pool: torch.cuda._POOL_HANDLE) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # Another thread may pin a training batch meanwhile.
        with torch.cuda.graph(self._graph, pool, capture_error_mode="thread_local"):
            self.outputs = function()

    def replay(self) -> Outputs:
        self._graph.replay()
        return self.outputs
