"""Two binary trees over the same nodes, in which the inner nodes of one are the leaves of the other.

The construction is that of Sanders, Speck and Träff (2009), which NCCL uses for all-reduce.
"""

from functools import lru_cache


@lru_cache(maxsize=64)
def tree_parents(nodes: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A root is its own parent, and has one child."""
    first = []
    for node in range(nodes):
        lowest_bit = node & -node
        above = (node ^ lowest_bit) | lowest_bit << 1
        first.append(above if above < nodes else node ^ lowest_bit)
    if nodes % 2:
        return tuple(first), tuple((first[node - 1] + 1) % nodes for node in range(nodes))
    return tuple(first), tuple(nodes - 1 - parent for parent in reversed(first))


@lru_cache(maxsize=8192)
def edges_cut(nodes: int, start: int, stop: int) -> int:
    """The edges of both trees that have one end in a range of nodes."""
    edges = (edge for parents in tree_parents(nodes) for edge in enumerate(parents))
    return sum((start <= child < stop) != (start <= parent < stop) for child, parent in edges)
