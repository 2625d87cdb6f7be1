"""The part of the decoder that one pipeline stage runs. Without a pipeline, that is all of it."""

from typing import Any

import torch
from torch import Tensor

from forerun.job.shape import Shape
from forerun.model.decoder import Decoder, Output, Readout
from forerun.model.kernels.cross_entropy import TrainedRows
from forerun.model.kernels.matmul import linear
from forerun.model.token_rows import TokenTable


class Stage(Decoder):
    def __init__(self, shape: Shape, compute_dtype: torch.dtype, index: int, split: tuple[range, ...]) -> None:
        """Build it on the meta device."""
        super().__init__(shape, compute_dtype)
        self.index, self.first, self.last = index, index == 0, index == len(split) - 1
        for layer in set(range(shape.layers)) - set(split[index]):
            del self.layers[str(layer)]
        if not (self.first or (self.last and shape.tied)):
            del self.embed_tokens
        if not self.last:
            del self.norm, self.lm_head

    @property
    def head_weight(self) -> Tensor:
        head = self.lm_head or self.embed_tokens
        return head.updated_weight() if isinstance(head, TokenTable) else head.weight

    def trained_head_rows(self) -> TrainedRows | None:
        """The rows of a frozen head that LoRA trains."""
        head = self.lm_head or self.embed_tokens
        return head.own_rows() if isinstance(head, TokenTable) else None

    def forward(
        self,
        tokens_bt: Tensor,
        positions_bt: Tensor | None = None,
        *,
        readout: Readout = linear,
        incoming: Tensor | None = None,
        **options: Any,
    ) -> Output:
        """`incoming` is the previous stage's output."""
        x = self.embed(tokens_bt) if incoming is None else incoming
        x, loads = self.run_layers(x, tokens_bt, positions_bt, **options)
        return Output(self.read_out(x, readout) if self.last else x, loads)
