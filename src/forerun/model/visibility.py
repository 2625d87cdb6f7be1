"""Which keys each query sees.

A row is a forest in depth-first order, and a token's position is its depth: its parent is the last earlier token whose
position is one less. A token sees itself and its ancestors. Packed documents are trees without branches, and sequences
that share a prefix are branches of one tree.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Visibility(NamedTuple):
    """Query q sees key k if `first_keys_bt[q] <= k <= q`, and, where there are branches, `q < subtree_ends_bt[k]`."""

    first_keys_bt: Tensor
    window: int = 0  # `first_keys_bt` includes it. The host can bound the keys by it without reading the device
    cached_keys: int = 0
    subtree_ends_bt: Tensor | None = None
    counted_bt: Tensor | None = None  # the tokens that have a loss, if not all


def first_visible_keys(positions_bt: Tensor, window: int, cached_keys: int) -> Tensor:
    """In rows without branches."""
    own_key = torch.arange(cached_keys, cached_keys + positions_bt.shape[1], device=positions_bt.device)
    return own_key - (positions_bt.clamp(max=window - 1) if window else positions_bt)


def first_visible_ancestors(positions_bt: Tensor, window: int) -> Tensor:
    """In rows with branches: the last token, up to each query, at the least depth that the query sees."""
    length = positions_bt.shape[1]
    columns = torch.arange(length, device=positions_bt.device)
    least_depths = (positions_bt - window + 1).clamp(min=0) if window else torch.zeros_like(positions_bt)
    by_depth = (positions_bt * length + columns).sort().values
    found = torch.searchsorted(by_depth, least_depths * length + columns, right=True) - 1
    return by_depth.gather(1, found) % length


def visibility_of(positions_bt: Tensor, window: int, subtree_ends_bt: Tensor | None, counted_bt: Tensor) -> Visibility:
    if subtree_ends_bt is None:
        first_keys_bt = first_visible_keys(positions_bt, window, 0)
    else:
        first_keys_bt = first_visible_ancestors(positions_bt, window)
    return Visibility(first_keys_bt, window, 0, subtree_ends_bt, counted_bt)
