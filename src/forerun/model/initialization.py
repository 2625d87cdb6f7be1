"""Initial weights. They depend on the seed and the parameter's name alone, never on device or layout."""

import math

import torch
import xxhash
from torch import Tensor

from forerun.arch import ParameterSpec, parameter_specs
from forerun.job.shape import Shape
from forerun.model.tensor_files import Parts


def initial_std(shape: Shape, weight: ParameterSpec) -> float:
    if weight.role == "embedding":
        return 1 / math.sqrt(shape.hidden) if shape.scale_embeddings else 1.0
    # All layers add to the residual stream, so each adds less in a deeper model.
    writers = 2 * shape.layers if weight.writes_residual else 1
    return 0.5 / math.sqrt(writers * weight.size[-1])


def initial_value(shape: Shape, weight: ParameterSpec, seed: int) -> Tensor:
    if weight.role in ("norm", "bias"):
        return torch.full(weight.size, float(weight.role == "norm" and not shape.zero_centered_norms))
    generator = torch.Generator().manual_seed(xxhash.xxh64_intdigest(weight.name.encode(), seed))
    return torch.empty(weight.size).normal_(std=initial_std(shape, weight), generator=generator)


@torch.no_grad()
def initialize(shape: Shape, parts: Parts, seed: int) -> None:
    weights = {weight.name: weight for weight in parameter_specs(shape)}
    for name, (tensor, box) in parts.items():
        if name in weights:
            tensor.copy_(initial_value(shape, weights[name], seed)[box.slices])
        else:
            tensor.zero_()
