"""The kind of RMSNorm that a shape asks for."""

from torch import Tensor

from forerun.job.shape import Shape
from forerun.model.kernels.pointwise import rms_norm
from forerun.model.layers import RMSNorm


class ZeroCenteredRMSNorm(RMSNorm):
    """The gain is 1 + weight. The weight is kept as checkpoints have it, since adding 1 in BF16 would round it."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, 1 + self.weight.float(), self.eps)


def norm_of(shape: Shape, width: int) -> RMSNorm:
    return (ZeroCenteredRMSNorm if shape.zero_centered_norms else RMSNorm)(width, shape.norm_eps)
