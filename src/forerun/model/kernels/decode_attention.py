"""Attention of one new token for each sequence, over a cache whose rows are filled to different lengths.

The heads that share a key head are given to the kernel as that head's queries, so that each key is read once.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.arch.attention import CHANNEL_ALIGNMENT
from forerun.model.kernels.fused_attention import fused_attention, has_flash_kernel, suited_to_kernel

# On a CPU, one more call of the kernel costs about as much as reading this many keys.
_KEYS_PER_CALL = 512


class _Band(NamedTuple):
    """Consecutive sequences of similar length."""

    rows: slice
    keys: int


class _RaggedRows(NamedTuple):
    """For flash attention, to which each head of each sequence is a sequence of its own."""

    query_starts: Tensor
    key_starts: Tensor
    key_counts: Tensor


class SeenKeys:
    """What follows from the positions of a step's tokens, for all layers with room for `room_tokens` keys."""

    def __init__(self, positions_b: Tensor, host_positions: list[int] | None, room_tokens: int) -> None:
        self.columns_b111 = (positions_b % room_tokens).view(-1, 1, 1, 1)
        self._counts_b = (positions_b + 1).clamp(max=room_tokens)
        self._host_positions = host_positions
        self._room_tokens = room_tokens
        self._biases: dict[torch.dtype, list[Tensor]] = {}
        self._ragged_rows: dict[tuple[int, int], _RaggedRows] = {}

    @cached_property
    def bands(self) -> list[_Band]:
        if self._host_positions is None:
            return [_Band(slice(len(self._counts_b)), self._room_tokens)]
        counts = [min(position + 1, self._room_tokens) for position in self._host_positions]
        bands = []
        first = 0
        longest = 0
        needed = 0
        for row, count in enumerate(counts):
            wasted = max(longest, count) * (row + 1 - first) - (needed + count)
            if wasted > _KEYS_PER_CALL:
                bands.append(_Band(slice(first, row), longest))
                first = row
                longest = needed = 0
            longest = max(longest, count)
            needed += count
        return [*bands, _Band(slice(first, len(counts)), longest)]

    def biases(self, dtype: torch.dtype) -> list[Tensor]:
        """One for each band."""
        if dtype not in self._biases:
            columns = torch.arange(max(band.keys for band in self.bands), device=self._counts_b.device)
            bias_b11k = torch.where(columns < self._counts_b.view(-1, 1, 1, 1), 0, -torch.inf).to(dtype)
            self._biases[dtype] = [bias_b11k[band.rows, ..., : band.keys].contiguous() for band in self.bands]
        return self._biases[dtype]

    def ragged_rows(self, kv_heads: int, group: int) -> _RaggedRows:
        if (kv_heads, group) not in self._ragged_rows:
            counts = self._counts_b.int()[:, None].repeat(1, kv_heads).flatten()
            rows = torch.arange(len(counts) + 1, dtype=torch.int32, device=counts.device)
            self._ragged_rows[kv_heads, group] = _RaggedRows(rows * group, rows * self._room_tokens, counts)
        return self._ragged_rows[kv_heads, group]


def decode_attention(
    q_b1hd: Tensor, k_bhtd: Tensor, v_bhtd: Tensor, seen: SeenKeys, sinks_h: Tensor | None, scale: float
) -> Tensor:
    """The cache may have more rows than there are queries."""
    rows, _, heads, head_dim = q_b1hd.shape
    kv_heads = k_bhtd.shape[1]
    if q_b1hd.is_cuda and sinks_h is None and has_flash_kernel(q_b1hd) and head_dim % CHANNEL_ALIGNMENT == 0:
        return ragged_flash_attention(q_b1hd, k_bhtd, v_bhtd, seen, scale)
    q_bghd = q_b1hd.reshape(rows, kv_heads, -1, head_dim).transpose(1, 2)
    sinks_gh = None if sinks_h is None else sinks_h.float().view(kv_heads, -1).T
    outputs = []
    for band, bias_b11k in zip(seen.bands, seen.biases(q_b1hd.dtype), strict=True):
        k_bthd = k_bhtd[band.rows, :, : band.keys].transpose(1, 2)
        v_bthd = v_bhtd[band.rows, :, : band.keys].transpose(1, 2)
        inputs = suited_to_kernel(q_bghd[band.rows], k_bthd, v_bthd, is_plain=False)
        bias_b1gk = bias_b11k.expand(-1, -1, heads // kv_heads, -1)
        outputs.append(fused_attention(*inputs, bias_b1gk, sinks_gh, scale).transpose(1, 2))
    out_bhgd = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return out_bhgd[..., :head_dim].reshape(q_b1hd.shape)


def ragged_flash_attention(q_b1hd: Tensor, k_bhtd: Tensor, v_bhtd: Tensor, seen: SeenKeys, scale: float) -> Tensor:
    """It reads only the keys that are there, although the host does not know how many that is."""
    rows, _, heads, head_dim = q_b1hd.shape
    _, kv_heads, room_tokens, _ = k_bhtd.shape
    group = heads // kv_heads
    ragged = seen.ragged_rows(kv_heads, group)
    q, k, v = (x.reshape(-1, 1, head_dim) for x in (q_b1hd, k_bhtd[:rows], v_bhtd[:rows]))
    out: Tensor = torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        ragged.query_starts,
        ragged.key_starts,
        group,
        room_tokens,
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        scale=scale,
        seqused_k=ragged.key_counts,
    )[0]
    return out.view(q_b1hd.shape)
