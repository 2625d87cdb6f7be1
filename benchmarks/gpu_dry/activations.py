"""Measure what a block saves for backward, and how many matrix FLOPs the model pays for that."""

import torch

from benchmarks.gpu_dry.checks import SavedActivations
from benchmarks.gpu_dry.null_cuda import NullCuda
from benchmarks.gpu_dry.roofline import Roofline
from forerun.arch import flops_per_token
from forerun.job.resolved import ResolvedJob
from forerun.train.batches import Batch
from forerun.train.train_state import TrainState


def measure_saved_activations(
    job: ResolvedJob, train_state: TrainState, batch: Batch, null: NullCuda
) -> SavedActivations:
    """From the allocator's growth between the ends of the second and the last block, in one micro-batch."""
    blocks = list(train_state.model.stages[0].layers.values())
    allocated_bytes: list[int] = []
    hooks = [
        block.register_forward_hook(lambda *_: allocated_bytes.append(torch.cuda.memory_allocated()))
        for block in (blocks[1], blocks[-1])
    ]
    roofline = Roofline(job.train.seq_len, 0, null.launches)
    with roofline.tracing(updating=False):
        train_state.stepper.forward_backward(batch.map(lambda field: field[: job.train.micro_batch]))
    train_state.model.finish_step()
    for hook in hooks:
        hook.remove()
    tokens = job.train.micro_batch * job.train.seq_len
    saved_bytes = (allocated_bytes[1] - allocated_bytes[0]) / (len(blocks) - 2)
    # A sequence of one token has next to no attention.
    model_flops = tokens * flops_per_token(job.shape, 1)
    return SavedActivations(saved_bytes / tokens / 2**10, roofline.model_matmul_flops / model_flops)
