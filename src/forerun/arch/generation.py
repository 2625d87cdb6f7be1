"""The sizes of the generator's batches and cache. The generator and the planner both read these."""

from forerun.arch.layers import cache_bytes
from forerun.job.shape import Shape

# More rows would hardly multiply faster.
MAX_ROWS = {"cpu": 64, "cuda": 256}
# Of the free memory. The rest is for the activations of a prefill, and on a CPU for other programs.
CACHE_SHARE = {"cpu": 0.5, "cuda": 0.8}
# Tokens in one pass. It bounds the activations, and keeps those of a CPU near its caches.
PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}
_CAPACITY_ALIGNMENT = 16
_SAMPLING_BYTES_PER_LOGIT = 32  # the logits, their probabilities, and sorting those


def cache_capacity(tokens: int, context: int) -> int:
    """From a ladder of sizes, so that the cache is seldom resized."""
    rung_tokens = max(_CAPACITY_ALIGNMENT, 2 ** (tokens.bit_length() - 3))
    return min(context, int(tokens + -tokens % rung_tokens))


def slot_bytes(shape: Shape, capacity_tokens: int, value_bytes: int) -> int:
    """What one running sequence needs."""
    return cache_bytes(shape, capacity_tokens, value_bytes) + _SAMPLING_BYTES_PER_LOGIT * shape.vocab
