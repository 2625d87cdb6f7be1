"""Which layers each pipeline stage runs."""

from functools import lru_cache
from itertools import accumulate

from forerun.counts.flops import layer_flops_per_token
from forerun.job.shape import Shape

# The embedding multiplies nothing, but each micro-batch writes and adds a gradient of its whole table.
_EMBEDDING_COST_IN_HEADS = 0.1


@lru_cache(maxsize=256)
def stage_layers(shape: Shape, stages: int, seq_len: int) -> tuple[range, ...]:
    """The split with the least sum of squared stage costs, which evens them out. The last may be the head alone."""
    if stages == 1:
        return (range(shape.layers),)
    head = 6.0 * shape.vocab * shape.hidden
    costs = [*(layer_flops_per_token(shape, layer, seq_len) for layer in range(shape.layers)), head]
    costs[0] += _EMBEDDING_COST_IN_HEADS * head
    before = [0.0, *accumulate(costs)]
    # For each count of leading layers: the best split of them into the stages so far, as (score, ends).
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, (0,))}
    for stage in range(stages):
        best = {
            end: min(
                (score + (before[end] - before[start]) ** 2, (*ends, end))
                for start, (score, ends) in best.items()
                if start < end
            )
            for end in range(stage + 1, len(costs) + 1)
        }
    ends = best[len(costs)][1]
    return tuple(range(ends[stage], min(ends[stage + 1], shape.layers)) for stage in range(stages))
