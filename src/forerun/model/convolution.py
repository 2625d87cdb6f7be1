"""The causal convolution that some token mixers are built on."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from forerun.model.kernels.convolution import ConvolutionCache, causal_convolution


class Positions(NamedTuple):
    """The inputs of a mixer that needs to know only where documents start."""

    positions_bt: Tensor


class CausalConvolution(nn.Module):
    def __init__(self, channels: int, width: int, with_silu: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, width))
        self.with_silu = with_silu

    def forward(self, x_btc: Tensor, positions_bt: Tensor, cache: ConvolutionCache | None) -> Tensor:
        return causal_convolution(x_btc, self.weight, positions_bt, cache, self.with_silu)
