"""Activation checkpointing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from forerun.job.schema import Recompute
from forerun.model.decoder import Decoder
from forerun.model.layers import FeedForward

# Unless it is given a policy, the compiler of older versions keeps all the products of custom autograd functions.
_NEEDS_POLICY = torch.__version__ < "2.13"


def _recompute_all(*_: Any, **__: Any) -> CheckpointPolicy:
    return CheckpointPolicy.PREFER_RECOMPUTE


_RECOMPUTING_ALL = partial(create_selective_checkpoint_contexts, _recompute_all)


def apply_recompute(model: Decoder, mode: Recompute) -> None:
    """`selective` recomputes only the feed-forward layers, which hold most activations. `full` recomputes all."""
    if mode == "none":
        return
    for block in model.layers.values():
        _recompute(block, "forward" if mode == "full" else "add_feed_forward")


def recompute_pointwise(model: Decoder, mode: Recompute, with_norms: bool) -> None:
    """Save neither the SwiGLU product nor the norms' outputs, though the next matrix product needs them in backward.

    Only the compiler can do this, and only within one graph. What `mode` recomputes anyway is left to it.
    """
    for block in model.layers.values():
        if with_norms and mode != "full":
            _recompute(block, "attention_input")
        if with_norms and mode == "none":
            _recompute(block, "feed_forward_input")
    for module in model.modules():
        if isinstance(module, FeedForward) and mode == "none":
            _recompute(module, "gated")


def _recompute(module: nn.Module, method: str) -> None:
    # Wrapping a method instead of the module keeps the parameters' names.
    setattr(module, method, _recomputed(getattr(module, method)))


def _recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    # A function of our own: the compiler would skip a call that starts in torch's `checkpoint`.
    def recomputed(*arguments: Any) -> Any:
        if _NEEDS_POLICY and torch.compiler.is_compiling():
            return checkpoint(
                forward, *arguments, use_reentrant=False, preserve_rng_state=False, context_fn=_RECOMPUTING_ALL
            )
        return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False)

    return recomputed
