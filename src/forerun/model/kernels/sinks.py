"""Attention sinks: each head has one more score in its softmax, which is learned and has no value.

A kernel that knows nothing of sinks still serves. Its output shrinks by the share of the softmax that is left to the
keys. Given that output, and a log-sum-exp that includes the sink, its backward pass makes the right gradients.
"""

import torch
from torch import Tensor


def with_sinks(out_hd: Tensor, logsumexp_h: Tensor, sinks_h: Tensor) -> tuple[Tensor, Tensor]:
    """Correct a kernel's output and log-sum-exp, which may have any leading dimensions."""
    share_of_keys = torch.sigmoid(logsumexp_h - sinks_h)
    return (out_hd * share_of_keys[..., None]).to(out_hd.dtype), torch.logaddexp(logsumexp_h, sinks_h)


def sinks_gradient(grad_hd: Tensor, out_hd: Tensor, logsumexp_h: Tensor, sinks_h: Tensor) -> Tensor:
    """From the corrected output and log-sum-exp."""
    by_query = torch.exp(sinks_h - logsumexp_h) * (grad_hd.float() * out_hd).sum(-1)
    return -by_query.flatten(0, -2).sum(0)
