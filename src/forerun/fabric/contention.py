"""How long the paths of a regular pattern are, and how much they share links, without listing them.

A pattern joins `peers` hosts that lie `gap` apart, and copies of it fill the fabric, as the groups of a training layout
do. Loads from hashing are expected values.
"""

import math
from typing import Literal, NamedTuple

from forerun.fabric.design import Design
from forerun.fabric.shapes import Clos, Dragonfly, Torus
from forerun.fabric.trees import edges_cut

Pattern = Literal["ring", "tree", "exchange"]

_GROUPS_EXAMINED, _BLOCKS_EXAMINED, _LARGEST_TREE_COUNTED = 16, 8, 512


class Paths(NamedTuple):
    """A slowdown is the time of a host's traffic over the time that its own link would need."""

    mean_links: float
    most_links: float
    mean_slowdown: float = 1.0
    worst_slowdown: float = 1.0


class Group(NamedTuple):
    """In an exchange, each peer may be an NVLink domain that has `each` of the group's hosts."""

    pattern: Pattern
    peers: int
    gap: int
    each: int = 1

    @property
    def flows_per_host(self) -> int:
        return {"ring": 1, "tree": min(4, 2 * self.peers - 2), "exchange": (self.peers - 1) * self.each}[self.pattern]

    def shares_leaving(self, block_hosts: int, hosts: int) -> tuple[float, float]:
        """With hosts cut into consecutive blocks: the most that leaves one, of a group's traffic and of a block's."""
        if block_hosts >= hosts:
            return 0.0, 0.0
        span = self.peers * self.gap
        groups = max(1, hosts // span)
        of_group = of_block = 0.0
        # Groups meet blocks in the same few ways over and over.
        for number in range(min(groups, block_hosts // math.gcd(span, block_hosts), _GROUPS_EXAMINED)):
            first, last = number * span // block_hosts, ((number + 1) * span - 1) // block_hosts
            if first < last:
                head, tail = (first + 1) * block_hosts - number * span, (number + 1) * span - last * block_hosts
                starts = range(head, span - tail, block_hosts)
                inner = max((self._leaving(at, block_hosts) for at in starts[:_BLOCKS_EXAMINED]), default=0.0)
                from_head, from_tail = self._leaving(0, head), self._leaving(span - tail, tail)
                of_group = max(of_group, (from_head + len(starts) * inner + from_tail) / span)
                before, after = (block_hosts - head) % span, (block_hosts - tail) % span * (number + 1 < groups)
                from_head += self._leaving(span - before, before)
                of_block = max(of_block, from_head, inner, from_tail + self._leaving(0, after))
        return of_group, of_block / block_hosts

    def _leaving(self, start: int, hosts: int) -> float:
        """How many hosts' traffic leaves a run of hosts, among the `gap` groups that lie interleaved."""
        if self.pattern == "exchange":
            return hosts * min(1.0, (self.peers - hosts / self.gap) / (self.peers - 1))
        around = min(hosts, self.gap, self.peers * self.gap - hosts)
        if self.pattern == "ring" or hosts <= self.gap:
            return around
        if self.peers > _LARGEST_TREE_COUNTED:  # two trees cut about twice what a ring does
            return min(hosts, 2 * around)
        cut = edges_cut(self.peers, start // self.gap, (start + hosts) // self.gap)
        return min(hosts, self.gap * cut / self.flows_per_host)

    def targets(self, block_hosts: int, blocks: int) -> int:
        """How many other blocks one block sends to."""
        spanned = max(1, min(math.ceil(self.peers * self.gap / block_hosts), self.peers, blocks) - 1)
        return spanned if self.pattern == "exchange" else min(spanned, 2 if self.pattern == "tree" else 1)


def paths(design: Design, group: Group) -> Paths:
    shape = design.shape
    if isinstance(shape, Clos):
        return _clos(design, shape, group)
    if isinstance(shape, Dragonfly):
        return _dragonfly(design, shape, group)
    return _torus(shape, group)


def _clos(design: Design, shape: Clos, group: Group) -> Paths:
    if shape.tiers == 1:
        return Paths(2, 2)
    off_leaf, leaf_share = group.shares_leaving(shape.hosts_per_leaf * shape.rails, shape.hosts)
    if (stride := group.gap // group.each) % shape.rails:
        rails_used = min(group.peers * group.each, shape.rails // math.gcd(stride, shape.rails))
        on_rail = 1 / rails_used if group.pattern == "exchange" else 0.0
        off_leaf, leaf_share = (1 - (1 - share) * on_rail for share in (off_leaf, leaf_share))
    pod_hosts = shape.hosts_per_leaf * shape.leaves_per_pod
    off_pod, pod_share = group.shares_leaving(pod_hosts, shape.hosts) if shape.tiers == 3 else (0.0, 0.0)
    leaf_hosts = min(shape.hosts_per_leaf, math.ceil(shape.hosts / shape.rails))
    tiers = ((leaf_share, leaf_hosts, shape.uplinks), (pod_share, pod_hosts, shape.uplinks * shape.core_links))
    to_spine, to_core = (max(1.0, _usual_load(design, group, *tier)) for tier in tiers)
    mean = 1 - off_leaf + (off_leaf - off_pod) * to_spine + off_pod * max(to_spine, to_core)
    worst = max(1.0, *(_load(design, group, *tier) for tier in tiers))
    return Paths(2 + 2 * off_leaf + 2 * off_pod, 2 + 2 * bool(off_leaf) + 2 * bool(off_pod), mean, worst)


def _load(design: Design, group: Group, share: float, hosts: int, links: int) -> float:
    """The fullest link of a bundle that `share` of the traffic of `hosts` crosses, in units of a host's rate."""
    if share <= 0:
        return 0.0
    if design.routing not in ("ecmp", "minimal"):
        return share * hosts / links
    bundles = design.planes * max(1, design.hosts // hosts)
    flows = max(1, round(share * hosts * group.flows_per_host))
    # A ring's flows collide on the way down as they did on the way up.
    return fullest_link(flows, links, bundles if group.pattern == "ring" else 2 * bundles) / group.flows_per_host


def _usual_load(design: Design, group: Group, share: float, hosts: int, links: int) -> float:
    """What one hop of a ring meets: the others that hash onto its link up or down, in the worst of the planes."""
    if design.routing != "ecmp" or group.pattern != "ring" or share * hosts < 1:
        return _load(design, group, share, hosts, links)
    return 1 + fullest_link(round(share * hosts) - 1, links, 2 * design.planes / links)


def fullest_link(flows: int, links: int, bundles: float) -> float:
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


def _dragonfly(design: Design, shape: Dragonfly, group: Group) -> Paths:
    per_switch, per_group, switches = shape.hosts_per_switch, shape.hosts_per_group, shape.switches_per_group
    off_group, group_share = group.shares_leaving(per_group, shape.hosts)
    off_switch, switch_share = group.shares_leaving(per_switch, shape.hosts)
    in_group = max(0.0, off_switch - off_group)
    near, near_detour = _mesh(design, group, in_group and switch_share - off_group, per_switch, switches, 1)
    far, far_detour = _mesh(design, group, group_share, per_group, shape.groups, shape.links_per_group_pair)
    local_hops = 1 - 1 / switches
    if off_group and switches > 1:  # the links to and from the switches that hold the global ones
        far = max(far, per_switch * (2 * off_group * local_hops + in_group * (1 + near_detour)) / (switches - 1))
        if design.routing in ("ecmp", "minimal"):
            gateways = min(switches, shape.links_per_group_pair * group.targets(per_group, shape.groups))
            crossing = 2 * off_group if group.pattern == "exchange" else min(1.0, off_group * switches)
            far = max(far, _load(design, group, crossing, per_switch, gateways))
    near_links, far_links = 3 + near_detour, 3 + 2 * local_hops + far_detour * (1 + local_hops)
    near, far, on_switch = max(near, 1), max(far, 1), 1 - in_group - off_group
    return Paths(
        2 * on_switch + in_group * near_links + off_group * far_links,
        far_links if off_group else near_links if in_group else 2,
        on_switch + in_group * near + off_group * far,
        max(near, far),
    )


def _mesh(design: Design, group: Group, share: float, hosts: int, nodes: int, each: int) -> tuple[float, float]:
    """The load on a full mesh with `each` links a pair, and the share of traffic that passes through a third node."""
    if share <= 0:
        return 0.0, 0.0
    direct, all_links = each * group.targets(hosts, nodes), each * (nodes - 1)
    wanted = share * hosts
    if design.routing in ("ecmp", "minimal"):
        return (_load(design, group, share, hosts, direct) if each > 1 else wanted / direct), 0.0
    if design.routing == "spray":
        detour = 1 - 2 / nodes
        return wanted * max((1 + detour) / all_links, (1 - detour) / direct), detour
    load = max(wanted / all_links, 2 * wanted / (all_links + direct))
    return load, max(0.0, 1 - direct * max(load, 1) / wanted)


class Axis(NamedTuple):
    """A group's extent along one dimension of a torus."""

    peers: int
    gap: int
    is_closed: bool  # it spans a side that wraps around


def torus_axes(shape: Torus, peers: int, gap: int) -> list[Axis]:
    """Empty unless the group is a box."""
    axes = []
    for side in shape.sides:
        if gap % side == 0:
            gap //= side
        elif peers > 1:
            here = min(peers, side // gap)
            if side % gap or peers % here or side % (here * gap):
                return []
            axes.append(Axis(here, gap, shape.wraps(side) and here * gap == side))
            peers, gap = peers // here, 1
    return axes if peers == 1 else []


def axis_ring(axis: Axis, both_ways: bool) -> Paths:
    """An open ring returns along the links that the opposite ring uses. Two peers on a closed one use both halves."""
    mean_links, most_links = float(axis.gap), axis.gap
    if not axis.is_closed:
        mean_links, most_links = 2 * axis.gap * (1 - 1 / axis.peers), axis.gap * (axis.peers - 1)
    load = axis.gap * (2 if both_ways and not axis.is_closed else 1)
    if axis.is_closed and axis.peers == 2:
        load = math.ceil(axis.gap / 2) * (2 if both_ways else 1)
    return Paths(mean_links, most_links, load, load)


def _torus(shape: Torus, group: Group) -> Paths:
    pattern, peers, gap, _ = group
    axes = torus_axes(shape, peers, gap) or torus_axes(shape, shape.hosts, 1)
    farthest = sum(axis.gap * (axis.peers // 2 if axis.is_closed else axis.peers - 1) for axis in axes)
    if pattern == "exchange":
        middles = [axis.gap * (axis.peers**2 // 4) / axis.peers / (2 if axis.is_closed else 1) for axis in axes]
        load = max(middles) * peers / (peers - 1)
        return Paths(farthest / 2, farthest, load, load)
    first = axis_ring(axes[0], both_ways=False)
    mean_links, most_links, turns = 0.0, 0.0, 1.0
    for axis in axes:  # a ring steps along the next dimension each time that it has been round this one
        along = axis_ring(axis, both_ways=False)
        mean_links, most_links, turns = (
            mean_links + turns * along.mean_links,
            most_links + along.most_links,
            turns / axis.peers,
        )
    return Paths(mean_links, most_links, first.mean_slowdown, first.worst_slowdown)
