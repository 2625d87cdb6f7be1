"""The mask that each attention kernel takes, and attention that skips what is masked."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from forerun.arch.attention import CPU_STRIP_QUERIES, FLEX_BLOCK_TOKENS, GPU_STRIP_QUERIES, GpuAttention, gpu_attention
from forerun.model.kernels import hand_tuned
from forerun.model.kernels.strip_attention import Strip, strip_attention
from forerun.model.kernels.varlen_attention import Documents, find_documents, varlen_attention
from forerun.model.visibility import Visibility

_AMPERE = 8  # the major compute capability
_BACKENDS_FOR_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_BIAS_ALIGNMENT = 16  # CUDA's memory-efficient kernel would keep a padded copy of any other bias
_MAX_NARROW_HEAD_DIM = 128
_SMALL_FLEX_TILES = {"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 32, "fwd_num_stages": 2, "bwd_num_stages": 1}
_SMALL_FLEX_TILES |= {f"bwd_BLOCK_{side}": 32 for side in ("M1", "N1", "M2", "N2")}

# None is plain causal attention, for which the flash kernels need no mask.
Mask = BlockMask | Documents | list[Strip] | None
MaskBuilder = Callable[[Visibility, torch.dtype], Mask]


def attention_kernel(
    device: torch.device, dtype: torch.dtype, head_dim: int, seq_len: int, compiled: bool
) -> GpuAttention | None:
    """For training. None on a CPU."""
    if device.type != "cuda":
        return None
    is_ampere_or_later = torch.cuda.get_device_capability(device)[0] >= _AMPERE
    return gpu_attention(is_ampere_or_later, compiled, dtype.itemsize, head_dim, seq_len)


def mask_builder(kernel: GpuAttention | None) -> MaskBuilder:
    builders: dict[GpuAttention | None, MaskBuilder] = {"flex": block_mask, "varlen": document_mask}
    return builders.get(kernel, strip_mask)


def strip_mask(visibility: Visibility, dtype: torch.dtype) -> list[Strip]:
    """Works on every device and for every length, without compiling."""
    first_keys_bt = visibility.first_keys_bt
    device = first_keys_bt.device
    strips = []
    start = visibility.cached_keys
    for first_bq in first_keys_bt.split(CPU_STRIP_QUERIES if device.type == "cpu" else GPU_STRIP_QUERIES, dim=1):
        end = start + first_bq.shape[1]
        selected = _keys_of_strip(visibility, first_bq, start, end)
        keys = selected if isinstance(selected, Tensor) else torch.arange(selected.start, end, device=device)
        queries_q1 = torch.arange(start, end, device=device)[:, None]
        unseen = (keys < first_bq[:, None, :, None]) | (keys > queries_q1)
        if visibility.subtree_ends_bt is not None:
            unseen |= queries_q1 >= visibility.subtree_ends_bt[:, None, None, selected]
        bias = torch.zeros(unseen.shape, dtype=dtype, device=device).masked_fill_(unseen, -torch.inf)
        strips.append(Strip(selected, bias))
        start = end
    return strips


def _keys_of_strip(visibility: Visibility, first_keys_bq: Tensor, start: int, end: int) -> slice | Tensor:
    """The keys that the queries from `start` to `end` may see."""
    if first_keys_bq.is_cuda and torch.is_grad_enabled():  # a training step does not wait for a GPU
        first = max(0, start - visibility.window) if visibility.window else 0
        return slice(first - first % _BIAS_ALIGNMENT, end)
    first = int(first_keys_bq.min())
    if visibility.subtree_ends_bt is None:
        return slice(first, end)
    # Other branches may lie between a shared prefix and these queries.
    is_seen = (visibility.subtree_ends_bt[:, first:end] > start).any(0)
    return slice(first, end) if is_seen.all() else first + is_seen.nonzero()[:, 0]


def document_mask(visibility: Visibility, dtype: torch.dtype) -> Mask:
    """For the memory-efficient kernel in training. Under a window it takes strips, which skip the keys before it."""
    assert visibility.subtree_ends_bt is None
    first_keys_bt = visibility.first_keys_bt
    length = first_keys_bt.shape[1]
    if 0 < visibility.window < length:
        return strip_mask(visibility, dtype)
    is_start_bt = first_keys_bt == torch.arange(length, device=first_keys_bt.device)
    return find_documents(is_start_bt, visibility.counted_bt)


def block_mask(visibility: Visibility, dtype: torch.dtype) -> BlockMask:
    """For flex attention in training. It follows from each block's bounds, with no host sync and nothing to compile."""
    first_keys_bt = visibility.first_keys_bt.int()
    ends_bt = None if visibility.subtree_ends_bt is None else visibility.subtree_ends_bt.int()
    length = first_keys_bt.shape[1]

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_in_range = (key <= query) & (key >= first_keys_bt[row, query])
        return is_in_range if ends_bt is None else is_in_range & (query < ends_bt[row, key])

    key_starts = torch.arange(0, length, FLEX_BLOCK_TOKENS, device=first_keys_bt.device)
    query_starts = key_starts[:, None]
    min_first, max_first = (bound[:, None, :, None] for bound in _bounds_by_block(first_keys_bt, padding=length))
    is_needed = (key_starts <= query_starts) & (min_first < key_starts + FLEX_BLOCK_TOKENS)
    is_full = (key_starts < query_starts) & (max_first <= key_starts)
    if ends_bt is not None:
        min_end, max_end = (bound[:, None, None, :] for bound in _bounds_by_block(ends_bt, padding=0))
        is_needed &= query_starts < max_end
        is_full &= query_starts + FLEX_BLOCK_TOKENS <= min_end
    mask = BlockMask.from_kv_blocks(
        *_counts_and_indices(is_needed & ~is_full),
        *_counts_and_indices(is_full),
        BLOCK_SIZE=FLEX_BLOCK_TOKENS,
        mask_mod=sees,
        seq_lengths=(length, length),
    )
    if ends_bt is not None:  # such rows have any length
        for by_token in (first_keys_bt, ends_bt):
            torch._dynamo.maybe_mark_dynamic(by_token, 1)
        for by_block in _block_tensors(mask):
            torch._dynamo.maybe_mark_dynamic(by_block, list(range(2, by_block.ndim)))
    return mask


def _block_tensors(mask: BlockMask) -> list[Any]:
    by_query = [mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices]
    by_key = [mask.q_num_blocks, mask.q_indices, mask.full_q_num_blocks, mask.full_q_indices]
    return by_query + by_key


def _with_length(mask: BlockMask, length: int) -> BlockMask:
    """The compiler would take the mask's own length as a constant, while that of the queries may be symbolic."""
    parts = [*_block_tensors(mask), mask.BLOCK_SIZE, mask.mask_mod]
    return BlockMask((length, length), *parts)


def _bounds_by_block(values_bt: Tensor, padding: int) -> tuple[Tensor, Tensor]:
    padded = F.pad(values_bt, (0, -values_bt.shape[1] % FLEX_BLOCK_TOKENS), value=padding)
    return padded.view(len(padded), -1, FLEX_BLOCK_TOKENS).aminmax(dim=2)


def _counts_and_indices(is_chosen_b1qk: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries, how many blocks of keys are chosen, and their indices before the others'."""
    flags = is_chosen_b1qk.int()
    return flags.sum(3, dtype=torch.int32), flags.argsort(dim=3, descending=True, stable=True).int()


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def attend(q_bthd: Tensor, k_bthd: Tensor, v_bthd: Tensor, mask: Mask) -> Tensor:
    if isinstance(mask, BlockMask):
        q, k, v = (x.transpose(1, 2) for x in (q_bthd, k_bthd, v_bthd))
        # Uncompiled, it would materialise all the scores.
        flex: Any = _compiled(flex_attention) if q.is_cuda and not torch.compiler.is_compiling() else flex_attention
        out = flex(q, k, v, block_mask=_with_length(mask, q.shape[2]), enable_gqa=True, kernel_options=_flex_options(q))
        return cast(Tensor, out).transpose(1, 2)
    if isinstance(mask, Documents):
        return varlen_attention(q_bthd, k_bthd, v_bthd, mask)
    if q_bthd.is_cuda and q_bthd.shape[2] != k_bthd.shape[2] and not _takes_flash_kernel(q_bthd, mask):
        # CUDA's memory-efficient kernel takes no grouped heads.
        k_bthd, v_bthd = (x.repeat_interleave(q_bthd.shape[2] // x.shape[2], dim=2) for x in (k_bthd, v_bthd))
    if mask is None:
        return _sdpa(q_bthd, k_bthd, v_bthd, None)
    if hand_tuned(q_bthd) and torch.is_grad_enabled():
        return strip_attention(q_bthd, k_bthd, v_bthd, mask)
    queries = q_bthd.split([strip.bias_b1qk.shape[2] for strip in mask], dim=1)
    parts = [_sdpa(q, k_bthd[:, keys], v_bthd[:, keys], bias) for q, (keys, bias) in zip(queries, mask, strict=True)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _flex_options(q: Tensor) -> dict[str, int] | None:
    """PyTorch's own tiles for wide heads need more shared memory than workstation and consumer GPUs have."""
    if not q.is_cuda or q.shape[3] <= _MAX_NARROW_HEAD_DIM:
        return None
    properties = torch.cuda.get_device_properties(q.device)
    is_data_center_gpu = properties.major in (9, 10) or (properties.major, properties.minor) == (_AMPERE, 0)
    return None if is_data_center_gpu else _SMALL_FLEX_TILES


def _takes_flash_kernel(q: Tensor, mask: Mask) -> bool:
    return mask is None and q.dtype != torch.float32 and torch.cuda.get_device_properties(q.device).major >= _AMPERE


def _sdpa(q_bthd: Tensor, k_bthd: Tensor, v_bthd: Tensor, bias: Tensor | None) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q_bthd, k_bthd, v_bthd))
    # Outside training, lengths vary. cuDNN, which recent GPUs prefer, would build a plan for each of them.
    with sdpa_kernel(_BACKENDS_FOR_ANY_LENGTH) if q.is_cuda and not torch.is_grad_enabled() else nullcontext():
        out = F.scaled_dot_product_attention(q, k, v, bias, is_causal=bias is None, enable_gqa=q.shape[1] != k.shape[1])
    return out.transpose(1, 2)
