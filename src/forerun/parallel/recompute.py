"""Activation checkpointing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from forerun.job.schema import Recompute
from forerun.model.decoder import Decoder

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
        module = block if mode == "full" else block.get_submodule("mlp")
        # Wrapping `forward` instead of the module keeps the parameters' names.
        module.forward = _recomputed(module.forward)


def _recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    # A function of our own: the compiler would skip a call that starts in torch's `checkpoint`.
    def recomputed(*arguments: Any) -> Any:
        if _NEEDS_POLICY and torch.compiler.is_compiling():
            return checkpoint(
                forward, *arguments, use_reentrant=False, preserve_rng_state=False, context_fn=_RECOMPUTING_ALL
            )
        return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False)

    return recomputed
