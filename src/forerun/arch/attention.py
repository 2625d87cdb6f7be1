"""How attention under a mask is computed in training. The model and the memory plan both read it from here."""

from typing import Literal

GpuAttention = Literal["flex", "varlen", "strips"]

CPU_STRIP_QUERIES = 64
GPU_STRIP_QUERIES = 1024
KEPT_STRIP_KEYS = 256  # a CPU keeps the probabilities of a strip with at most this many keys, and recomputes the others
# The bias of a strip with at most this many keys is kept for all layers. A wider one is built whenever it is needed.
CPU_KEPT_BIAS_KEYS = 2048
GPU_KEPT_BIAS_KEYS = 8192
FLEX_BLOCK_TOKENS = 128
_FLEX_HEAD_DIMS = range(16, 257)
# In shorter sequences, there is too little to skip to give up CUDA graphs for it.
_MIN_VARLEN_SEQ_LEN = 257
CHANNEL_ALIGNMENT = 8  # of a head, in CUDA's memory-efficient kernel


def kept_probabilities(seq_len: int) -> float:
    """For each token and head on a CPU, if no document boundary shortens a strip."""
    tokens = min(seq_len, KEPT_STRIP_KEYS)
    return tokens / seq_len * min(tokens, (tokens + CPU_STRIP_QUERIES) / 2)


def gpu_attention(
    is_ampere_or_later: bool, compiled: bool, value_bytes: int, head_dim: int, seq_len: int
) -> GpuAttention:
    """The kernel for a document mask: flex attention, or the memory-efficient kernel by document or by strip.

    Triton uses no tensor cores before Ampere. In FP32 or with wider heads, flex attention's tiles outgrow the shared
    memory of smaller GPUs. Within one block it has nothing to skip, and picks a kernel for decoding that does not
    compile with grouped heads.
    """
    if is_ampere_or_later and value_bytes == 2 and head_dim in _FLEX_HEAD_DIMS:
        return "flex" if compiled and seq_len > FLEX_BLOCK_TOKENS else "strips"
    suits_varlen = seq_len >= _MIN_VARLEN_SEQ_LEN and head_dim % CHANNEL_ALIGNMENT == 0
    return "varlen" if suits_varlen else "strips"
