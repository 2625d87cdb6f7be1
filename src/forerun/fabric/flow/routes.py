"""Routes as a sparse matrix: the share of each stream's rate that crosses each resource, a link or a pool of links.

A flow is one stream if its packets are spread, and a stream for each plane if it keeps to single paths.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forerun.fabric.design import Design
from forerun.fabric.shapes import Torus
from forerun.fabric.wiring import Bools, Floats, Ints


class Demand(NamedTuple):
    """`hashes` has a random number for each flow and plane, which stays the same when links change."""

    src: Ints
    dst: Ints
    size_bytes: Floats
    hashes: Ints


class Legs(NamedTuple):
    """The part of a flow on one plane."""

    stream: Ints
    flow: Ints
    plane: Ints
    share: Floats

    def where(self, chosen: Bools) -> "Legs":
        return Legs(self.stream[chosen], self.flow[chosen], self.plane[chosen], self.share[chosen])


class Spread(NamedTuple):
    """The share of a pool's traffic that each of its links carries."""

    pools: Ints
    links: Ints
    shares: Floats


@dataclass(frozen=True)
class Routes:
    """A stream's entries run from `first_entry[stream]` to that of the next. Resources start with the links."""

    first_entry: Ints
    stream: Ints
    resource: Ints
    share: Floats
    bytes_per_ns: Floats
    path_links: Floats
    spreads: list[Spread]

    def link_bytes(self, resource_bytes: Floats, links: int) -> Floats:
        carried = resource_bytes[:links].copy()
        for pools, members, shares in self.spreads:
            carried += np.bincount(members, resource_bytes[pools] * shares, links)
        return carried


def keeps_to_one_path(design: Design) -> bool:
    return design.routing in ("ecmp", "minimal")


def streams_per_flow(design: Design) -> int:
    return design.planes if keeps_to_one_path(design) and not isinstance(design.shape, Torus) else 1


def shares_of(amounts: Floats, totals: Floats) -> Floats:
    shares: Floats = amounts / np.where(totals > 0, totals, 1)
    return shares


class RouteBuilder:
    def __init__(self, link_bytes_per_ns: Floats, streams: int) -> None:
        self._capacities, self._streams = [link_bytes_per_ns], streams
        self._entries: list[tuple[Ints, Ints, Floats]] = []
        self._spreads: list[Spread] = []

    def pools(self, bytes_per_ns: Floats) -> Ints:
        """New resources, numbered in an array of the same shape."""
        first = sum(map(len, self._capacities))
        self._capacities.append(bytes_per_ns.ravel())
        return first + np.arange(bytes_per_ns.size).reshape(bytes_per_ns.shape)

    def spread(self, pools: Ints, links: Ints, shares: Floats) -> None:
        self._spreads.append(Spread(*(array.ravel() for array in np.broadcast_arrays(pools, links, shares))))

    def use(self, streams: Ints, resources: Ints, shares: Floats) -> None:
        used = shares > 0
        self._entries.append(
            (streams[used].astype(np.int32), resources[used].astype(np.int32), shares[used].astype(np.float32))
        )

    def build(self, path_links: Floats) -> Routes:
        """A stream that was given no way at all is tied to a resource without capacity."""
        counts = sum(np.bincount(streams, minlength=self._streams) for streams, _, _ in self._entries)
        stranded = np.flatnonzero(np.broadcast_to(counts, self._streams) == 0)
        self.use(stranded, self.pools(np.zeros(1)).repeat(len(stranded)), np.ones(len(stranded)))
        streams, resources, shares = (np.concatenate(column) for column in zip(*self._entries, strict=True))
        self._entries.clear()
        order = np.argsort(streams, kind="stable")
        first_entry = np.append(0, np.bincount(streams, minlength=self._streams).cumsum())
        capacities = np.concatenate(self._capacities)
        return Routes(
            first_entry, streams[order], resources[order], shares[order], capacities, path_links, self._spreads
        )


def leave_nics(design: Design, demand: Demand, capacity: Floats, is_open: Bools) -> tuple[RouteBuilder, Legs]:
    """Splits flows equally over the planes that reach their receiver. `is_open` says so for the switches between."""
    planes = np.arange(design.planes)
    out, back = (
        2 * (demand.src[:, None] * design.planes + planes),
        2 * (demand.dst[:, None] * design.planes + planes) + 1,
    )
    if keeps_to_one_path(design):
        flow, plane = np.indices(out.shape).reshape(2, -1)
        legs = Legs(np.arange(len(flow)), flow, plane, np.ones(len(flow)))
    else:
        is_open = is_open & (capacity[out] > 0) & (capacity[back] > 0)
        flow, plane = np.nonzero(is_open)
        legs = Legs(flow, flow, plane, 1 / is_open.sum(axis=1)[flow])
    builder = RouteBuilder(capacity, len(demand.src) * streams_per_flow(design))
    builder.use(legs.stream, out[flow, plane], legs.share)
    builder.use(legs.stream, back[flow, plane], legs.share)
    return builder, legs
