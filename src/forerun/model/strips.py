"""A mask as strips of consecutive queries, each with the keys that it sees."""

from typing import NamedTuple

import torch
from torch import Tensor

from forerun.model.visibility import Visibility


class UnbuiltBias(NamedTuple):
    """Stands for a bias that is too wide to keep. All of a long sequence's would take quadratic memory."""

    visibility: Visibility
    first_query: int  # counted as keys are
    dtype: torch.dtype


class Strip(NamedTuple):
    query_count: int
    keys: slice | Tensor  # those that any of its queries sees
    bias: Tensor | UnbuiltBias


def key_count(keys: slice | Tensor) -> int:
    return len(keys) if isinstance(keys, Tensor) else int(keys.stop - keys.start)


def bias_of(strip: Strip) -> Tensor:
    """For each sequence, all heads, each query and each key: 0 if it is seen, and otherwise minus infinity."""
    if isinstance(strip.bias, Tensor):
        return strip.bias
    visibility, start, dtype = strip.bias
    first_keys_bq = visibility.first_keys_bt.narrow(1, start - visibility.cached_keys, strip.query_count)
    device = first_keys_bq.device
    keys = strip.keys
    if isinstance(keys, slice):
        keys = torch.arange(keys.start, keys.stop, device=device)
    queries_q1 = torch.arange(start, start + strip.query_count, device=device)[:, None]
    unseen = (keys < first_keys_bq[:, None, :, None]) | (keys > queries_q1)
    if visibility.subtree_ends_bt is not None:
        unseen |= queries_q1 >= visibility.subtree_ends_bt[:, None, None, strip.keys]
    return torch.zeros(unseen.shape, dtype=dtype, device=device).masked_fill_(unseen, -torch.inf)
