"""The activation bytes per token that one block saves for the backward pass."""

from typing import NamedTuple

from forerun.arch.activations import saved_values
from forerun.arch.attention import GPU_STRIP_QUERIES, kept_probabilities
from forerun.job.schema import Recompute
from forerun.plan.step.rank_share import splits_experts_by_tp
from forerun.plan.step.workload import Workload


class Activations(NamedTuple):
    kept: float
    whole: float  # with nothing recomputed
    passing: float  # temporary gradients during its backward pass


def block_activations(workload: Workload, moe: bool, tp: int, ep: int, recompute: Recompute) -> Activations:
    """Estimate activations for Forerun on a CPU, and for other trainers."""
    shape = workload.shape
    saved = saved_values(shape, shape.layers - 1 if moe else 0)
    stream = saved.stream / (tp if workload.sequence_parallel else 1)
    # Forerun keeps a half's gathered input. Megatron gathers it again in backward.
    normed = stream if workload.trainer == "megatron" else saved.stream
    probabilities = workload.own * shape.heads * kept_probabilities(workload.seq_len) * 4 / workload.value_bytes
    attention = stream + normed + (saved.attention + probabilities) / tp
    rows = (
        saved.routed_rows / (1 if splits_experts_by_tp(workload, ep) else tp) * (1 if workload.own and ep == 1 else 2)
    )
    inner = normed + (saved.inner + saved.routed_inner) / tp + rows
    if workload.eager:  # each norm keeps its input in FP32 and its unscaled output; SwiGLU, the gate's activation
        attention += 2 * stream
        inner += 2 * stream + (saved.inner + saved.routed_inner) / 3 / tp
    kept = whole = attention + stream + inner
    if recompute == "full":
        kept = stream
    elif recompute == "selective" and workload.trainer == "megatron" and not workload.published:
        kept = whole - saved.routed_inner / 3 / tp  # a dense block's norms and activation are fused, and stay
    elif recompute == "selective" and workload.flash_attention:
        kept = {"forerun": whole - inner + normed, "fsdp": whole / 2, "megatron": whole - inner / 3}[workload.trainer]
    return Activations(*(workload.value_bytes * values for values in (kept, whole, 2 * inner / 3 + 2 * stream)))


def gpu_block_activations(workload: Workload, moe: bool, tp: int, ep: int, recompute: Recompute) -> Activations:
    """Estimate for Forerun on a GPU. In eager mode, autograd also saves what the compiler would recompute."""
    shape, eager = workload.shape, not workload.compiled
    saved, widening = saved_values(shape, shape.layers - 1 if moe else 0), 4 / workload.value_bytes
    stream, normed = saved.stream / tp, saved.stream  # each half keeps its input as tensor parallelism gathered it
    # Compiled FP8 layers keep no inputs: backward recomputes them as it casts them.
    remakes_inputs = workload.precision == "fp8" and not eager and shape.hidden >= workload.fp8_min_width
    layer_input: float = 0 if remakes_inputs else normed
    residual = stream * workload.stream_value_bytes / workload.value_bytes
    norm_input = stream * widening if eager else residual

    query, key = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    attention = saved.attention + eager * shape.qk_norm * (query + key) * (widening - 1)
    if workload.attends_in_strips:  # keys and values are repeated for each head, and the strips' outputs joined
        attention += 2 * (query - key) + query * (workload.seq_len > GPU_STRIP_QUERIES)
    attention = norm_input + layer_input + attention / tp

    # SwiGLU's activation, and an expert's values before the router's weight scales them.
    inner = saved.inner * (1 + (eager - remakes_inputs) / 3) + saved.routed_inner * (1 + 2 * eager / 3)
    if saved.routed_rows:  # in FP16 the router takes an FP32 copy of its input
        layer_input = normed * (1 + workload.fp16 * (widening - (not saved.inner)))
    feed_forward = norm_input + layer_input + inner / tp + saved.routed_rows

    whole = attention + feed_forward
    kept = {"none": whole, "selective": attention + norm_input + normed, "full": residual}[recompute]
    passing = (saved.inner + saved.routed_inner) * 2 / 3 / tp + saved.routed_rows * (2 if ep > 1 else 1) + 2 * normed
    passing += 2 * (residual - stream)  # the stream's gradients are as wide as it is
    return Activations(*(workload.value_bytes * values for values in (kept, whole, passing)))
