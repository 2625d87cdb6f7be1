"""The model's operations. Each is a plain formula, which GPUs compile, and a hand-tuned form for FP32 on a CPU.

Compiling costs a CPU half a minute and a C++ compiler, so there the passes over memory are cut by hand instead.
Without gradients, norms, rotations and projections stay plain: they then round exactly as transformers does.
"""

import torch
from torch import Tensor


def hand_tuned(x: Tensor) -> bool:
    return x.device.type == "cpu" and x.dtype == torch.float32 and not torch.compiler.is_compiling()
