"""The causal convolution that some token mixers are built on."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from forerun.model.cache import StateCache
from forerun.model.kernels.convolution import causal_convolution


class Positions(NamedTuple):
    """The inputs of a mixer that needs to know only where documents start."""

    positions_bt: Tensor


class CausalConvolution(nn.Module):
    def __init__(self, channels: int, width: int, with_silu: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, width))
        self.with_silu = with_silu

    def forward(self, x_btc: Tensor, positions_bt: Tensor, cache: StateCache | None) -> Tensor:
        if cache is None:
            return self._convolved(None, x_btc, positions_bt)
        channels, _, width = self.weight.shape
        return cache.advance(self._convolved, (width - 1, channels), x_btc.dtype, x_btc, positions_bt)

    def _convolved(self, history_btc: Tensor | None, x_btc: Tensor, positions_bt: Tensor) -> Tensor:
        return causal_convolution(x_btc, self.weight, positions_bt, history_btc, self.with_silu)
