"""How long the paths of a regular pattern are, and how much they share links, without listing them.

A pattern joins `peers` hosts that lie `gap` apart, and copies of it fill the fabric, as the groups of a training layout
do. The formulas are exact where groups line up with switches; elsewhere they are averages.
"""

import math
from typing import Literal, NamedTuple

from forerun.fabric.design import Design
from forerun.fabric.shapes import Clos, Dragonfly, Torus

Pattern = Literal["ring", "tree", "exchange"]


class Paths(NamedTuple):
    """A slowdown is the time of a host's traffic over the time that its own link would need."""

    mean_links: float
    most_links: float
    mean_slowdown: float = 1.0
    worst_slowdown: float = 1.0


def paths(design: Design, pattern: Pattern, peers: int, gap: int) -> Paths:
    shape = design.shape
    if isinstance(shape, Clos):
        return _clos(design, shape, pattern, peers, gap)
    if isinstance(shape, Dragonfly):
        return _dragonfly(design, shape, pattern, peers, gap)
    return _torus(shape, pattern, peers, gap)


def leaving_share(pattern: Pattern, peers: int, gap: int, block_hosts: float) -> float:
    """The share of traffic that leaves a block of consecutive hosts."""
    together = max(1.0, block_hosts / gap)
    if together >= peers:
        return 0.0
    if pattern == "exchange":
        return (peers - together) / (peers - 1)
    return min(1.0, (2 if pattern == "tree" else 1) / together)


def _clos(design: Design, shape: Clos, pattern: Pattern, peers: int, gap: int) -> Paths:
    if shape.tiers == 1:
        return Paths(2, 2)
    off_leaf = leaving_share(pattern, peers, gap, shape.hosts_per_leaf * shape.rails)
    if gap % shape.rails:
        rails_used = min(peers, shape.rails // math.gcd(gap, shape.rails))
        off_leaf = 1 - (peers / rails_used - 1) / (peers - 1) * (1 - off_leaf) if pattern == "exchange" else 1.0
    pod_hosts = shape.hosts_per_leaf * shape.leaves_per_pod
    off_pod = leaving_share(pattern, peers, gap, pod_hosts) if shape.tiers == 3 else 0.0
    tiers = [(off_leaf, shape.hosts_per_leaf, shape.uplinks), (off_pod, pod_hosts, shape.uplinks * shape.core_links)]
    slowdowns, slowdown = [], 1.0
    for share, hosts, links in tiers:
        if share:
            slowdown = max(slowdown, _load(design, pattern, peers, share, hosts, links))
        slowdowns.append(slowdown)
    mean = 1 - off_leaf + (off_leaf - off_pod) * slowdowns[0] + off_pod * slowdowns[1]
    return Paths(2 + 2 * off_leaf + 2 * off_pod, 2 + 2 * bool(off_leaf) + 2 * bool(off_pod), mean, slowdown)


def _load(design: Design, pattern: Pattern, peers: int, share: float, hosts: int, links: int) -> float:
    """The fullest link of a bundle that `share` of the traffic of `hosts` crosses, in units of a host's rate."""
    if design.routing != "ecmp":
        return share * hosts / links
    flows_per_host = {"ring": 1, "tree": 4, "exchange": peers - 1}[pattern]
    bundles = design.planes * max(1, design.hosts // hosts)
    flows = max(1, round(share * hosts * flows_per_host))
    return fullest_link(flows, links, bundles if pattern == "ring" else 2 * bundles) / flows_per_host


def fullest_link(flows: int, links: int, bundles: int) -> float:
    """The expected most flows on one link, when each bundle hashes `flows` onto its `links`."""
    if links == 1:
        return flows
    mean, draws = flows / links, links * bundles
    if mean > 200:
        return mean + math.sqrt(2 * mean * (1 - 1 / links) * math.log(draws))
    chance, at_most, expected = (1 - 1 / links) ** flows, 0.0, 0.0
    for count in range(flows):
        at_most += chance
        exceeded = 1 - min(at_most, 1.0) ** draws
        expected += exceeded
        if exceeded < 1e-4:
            break
        chance *= (flows - count) / (count + 1) / (links - 1)
    return max(expected, mean)


def _dragonfly(design: Design, shape: Dragonfly, pattern: Pattern, peers: int, gap: int) -> Paths:
    off_switch = leaving_share(pattern, peers, gap, shape.hosts_per_switch)
    off_group = leaving_share(pattern, peers, gap, shape.hosts_per_group)
    return Paths(2 + off_switch + 2 * off_group, 2 + bool(off_switch) + 2 * bool(off_group))


def _torus(shape: Torus, pattern: Pattern, peers: int, gap: int) -> Paths:
    return Paths(1, 1)
