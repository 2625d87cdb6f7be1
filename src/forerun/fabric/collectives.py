"""The time of a collective in closed form, cheap enough for a search over layouts.

    network = Network(gbps=400, domain=Domain(gpus=8, gbps=3600))       # or Network.of(resolve(fabric_spec))
    network.seconds("all_reduce", 2**30, ranks=64, stride=8)

A group is `ranks` GPUs that lie `stride` apart, and all groups of that shape run at once. Sizes are those of
nccl-tests: the whole buffer of one rank. The algorithms are the ones that `fabric.schedule` hands to the simulators.
Left out: the GPU's time to add, and reduction inside switches.
"""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from forerun.fabric import contention
from forerun.fabric.design import Design, Domain
from forerun.job.fabric_spec import Algorithm

__all__ = ["ALGORITHMS", "Collective", "Domain", "Network", "bus_factor", "ranks_in_domain"]

Collective = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send"]

ALGORITHMS: dict[str, tuple[Algorithm, ...]] = {
    "all_reduce": ("ring", "hierarchical", "tree"),
    "all_gather": ("ring", "hierarchical"),
    "reduce_scatter": ("ring", "hierarchical"),
    "all_to_all": ("direct", "hierarchical"),
    "send": ("direct",),
}
TREE_CHUNKS = 64  # each half of the buffer is pipelined through its tree in this many pieces


def bus_factor(collective: str, ranks: int) -> float:
    """Bus bandwidth over size / time, as nccl-tests defines it."""
    if collective == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (
        (ranks - 1) / ranks if collective in ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter") else 1
    )


def ranks_in_domain(ranks: int, stride: int, domain_gpus: int) -> int:
    """How many of a group's ranks share each NVLink domain. Groups are taken to be placed in equal parts."""
    return next(count for count in range(max(1, min(ranks, domain_gpus // stride)), 0, -1) if ranks % count == 0)


class Cost(NamedTuple):
    """The larger of two lines in the size: the chain of dependent messages, and the busiest link."""

    chain_seconds: float
    chain_seconds_per_byte: float
    link_seconds: float
    link_seconds_per_byte: float

    def plus(self, seconds: float, seconds_per_byte: float) -> "Cost":
        return Cost(self[0] + seconds, self[1] + seconds_per_byte, self[2] + seconds, self[3] + seconds_per_byte)

    def at(self, size_bytes: float) -> float:
        return max(self[0] + self[1] * size_bytes, self[2] + self[3] * size_bytes)


class Hop(NamedTuple):
    """A message between domains."""

    mean_seconds: float
    worst_seconds: float
    mean_seconds_per_byte: float
    worst_seconds_per_byte: float


@dataclass(frozen=True)
class Network:
    """Make one and keep it: it remembers each group that it has priced.

    `gbps` is one GPU's rate into the network, each way. `latency_us` is what each message between domains costs, on top
    of its path where there is a `design`. `efficiency` is the share of the rate that is reached, on top of the design's
    headers and collisions. `oversubscription` stands in for a design: it slows all traffic between domains.
    """

    gbps: float
    latency_us: float = 5.0
    domain: Domain = field(default_factory=Domain)
    efficiency: float = 1.0
    oversubscription: float = 1.0
    design: Design | None = None
    _costs: dict[tuple[str, int, int, str | None], tuple[Cost, ...]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @classmethod
    def of(
        cls, design: Design, latency_us: float = 0.0, domain: Domain | None = None, efficiency: float = 1.0
    ) -> "Network":
        return cls(design.nic_gbps, latency_us, domain or design.domain, efficiency, design=design)

    def seconds(
        self, collective: Collective, size_bytes: float, ranks: int, stride: int = 1, algorithm: Algorithm | None = None
    ) -> float:
        """With the fastest algorithm, unless one is named. In a `send`, each rank sends its buffer to the next."""
        key = (collective, ranks, stride, algorithm)
        costs = self._costs.get(key)
        if costs is None:
            names = (algorithm,) if algorithm else ALGORITHMS[collective]
            costs = self._costs[key] = tuple({self._cost(collective, name, ranks, stride) for name in names})
        best = math.inf
        for chain, chain_per_byte, link, link_per_byte in costs:
            chain += chain_per_byte * size_bytes
            link += link_per_byte * size_bytes
            if chain < best and link < best:
                best = chain if chain > link else link
        return best

    def _cost(self, collective: Collective, algorithm: Algorithm, ranks: int, stride: int) -> Cost:
        if algorithm not in ALGORITHMS[collective]:
            raise ValueError(f"{collective} runs as {' or '.join(ALGORITHMS[collective])}, not as {algorithm}")
        if ranks == 1:
            return Cost(0.0, 0.0, 0.0, 0.0)
        inside = ranks_in_domain(ranks, stride, self.domain.gpus)
        nodes = ranks // inside
        if collective == "send":
            return self._send(inside, nodes, stride)
        if collective == "all_to_all":
            return self._all_to_all(inside, nodes, stride, algorithm == "hierarchical")
        passes = 2 if collective == "all_reduce" else 1
        if algorithm == "ring" and nodes > 1:
            return self._ring(passes, inside, nodes, stride * inside, 1.0)
        across = Cost(0.0, 0.0, 0.0, 0.0)
        if nodes > 1 and algorithm == "tree":
            across = self._tree(nodes, stride * inside, 1 / inside)
        elif nodes > 1:
            across = self._ring(passes, 1, nodes, stride * inside, 1 / inside)
        steps = passes * (inside - 1)
        return across.plus(steps * self._nvlink_seconds, steps * self._nvlink_seconds_per_byte / inside)

    @property
    def _nvlink_seconds(self) -> float:
        return self.domain.latency_ns * 1e-9

    @property
    def _nvlink_seconds_per_byte(self) -> float:
        return 8e-9 / self.domain.gbps

    def _hop(self, pattern: contention.Pattern, nodes: int, gap: int) -> Hop:
        seconds, per_byte = self.latency_us * 1e-6, 8e-9 / (self.gbps * self.efficiency)
        if (design := self.design) is None:
            return Hop(seconds, seconds, per_byte * self.oversubscription, per_byte * self.oversubscription)
        paths = contention.paths(design, pattern, nodes, gap)
        per_byte *= design.mtu_bytes / design.payload_bytes
        return Hop(
            seconds + design.latency_ns(paths.mean_links, design.mtu_bytes) * 1e-9,
            seconds + design.latency_ns(paths.most_links, design.mtu_bytes) * 1e-9,
            per_byte * paths.mean_slowdown,
            per_byte * paths.worst_slowdown,
        )

    def _ring(self, passes: int, inside: int, nodes: int, gap: int, share: float) -> Cost:
        """As in NCCL, `inside` rings run side by side, and each leaves a domain through another GPU's NIC."""
        hop, ranks = self._hop("ring", nodes, gap), inside * nodes
        steps, nvlink_share = passes * (ranks - 1), (inside - 1) / inside
        sent = steps * share / ranks
        nvlink_per_byte = nvlink_share * self._nvlink_seconds_per_byte
        return Cost(
            steps * (nvlink_share * self._nvlink_seconds + hop.mean_seconds / inside),
            sent * (nvlink_share * nvlink_per_byte + hop.mean_seconds_per_byte / inside**2),
            hop.worst_seconds,
            sent * max(nvlink_per_byte, hop.worst_seconds_per_byte / inside),
        )

    def _tree(self, nodes: int, gap: int, share: float) -> Cost:
        """Two binary trees with half the buffer each. A rank sends on up to four edges, and the pipeline must fill."""
        hop, depth = self._hop("tree", nodes, gap), (nodes - 1).bit_length()
        fill_seconds = 2 * sum(self._hop("ring", 2, gap << level).worst_seconds for level in range(depth))
        edge_per_byte = share / 2 * min(4, 2 * (nodes - 1)) * hop.worst_seconds_per_byte
        per_byte = edge_per_byte * (1 + (2 * depth - 1) / TREE_CHUNKS)
        return Cost(fill_seconds, per_byte, 0.0, 0.0)

    def _all_to_all(self, inside: int, nodes: int, stride: int, gather_first: bool) -> Cost:
        ranks = inside * nodes
        nvlink_seconds = self._nvlink_seconds if inside > 1 else 0.0
        nvlink_per_byte = (inside - 1) / ranks * self._nvlink_seconds_per_byte
        if nodes == 1:
            return Cost(nvlink_seconds, nvlink_per_byte, 0.0, 0.0)
        hop = self._hop("exchange", nodes, stride * inside)
        per_byte = (nodes - 1) / nodes * hop.worst_seconds_per_byte
        if gather_first:
            return Cost(hop.worst_seconds, per_byte, 0.0, 0.0).plus(nvlink_seconds, nvlink_per_byte * nodes)
        return Cost(hop.worst_seconds, per_byte, nvlink_seconds, nvlink_per_byte)

    def _send(self, inside: int, nodes: int, stride: int) -> Cost:
        nvlink = (self._nvlink_seconds, self._nvlink_seconds_per_byte) if inside > 1 else (0.0, 0.0)
        if nodes == 1:
            return Cost(*nvlink, 0.0, 0.0)
        hop = self._hop("ring", inside * nodes, stride)
        return Cost(hop.worst_seconds, hop.worst_seconds_per_byte, *nvlink)
