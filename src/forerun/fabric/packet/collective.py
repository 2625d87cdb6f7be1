"""A collective as single messages, each waiting for those that bring its data."""

from typing import NamedTuple

import numpy as np

from forerun.fabric.messages import Messages
from forerun.fabric.schedule import Exchange, Part, Ring, Schedule, Trees
from forerun.fabric.wiring import Bools, Ints


class _Graph(NamedTuple):
    """Connections, the messages that repeat on each, and edges between message numbers: repeat * connections + own."""

    src: Ints
    dst: Ints
    on_nvlink: Bools
    repeats: int
    edges: Ints


def _ring(ring: Ring) -> _Graph:
    """Ring r enters domain d at rank r - d, goes round it, and leaves for the same rank of the next: the same rail."""
    _, nodes, inside = ring.members.shape
    number, node, position = np.indices((ring.side_by_side, nodes, inside))
    src = ring.members[:, node, (number - node + position) % inside].reshape(-1, nodes * inside)
    on_nvlink = np.broadcast_to((position < inside - 1)[0].ravel() | (nodes == 1), src.shape)
    following = np.roll(np.arange(src.size).reshape(src.shape), -1, axis=1).ravel()
    steps = src.size * np.arange(ring.steps - 1)[:, None]
    edges = np.stack([steps + np.arange(src.size), steps + src.size + following]).reshape(2, -1)
    return _Graph(src.ravel(), src.ravel()[following], on_nvlink.ravel(), ring.steps, edges)


def _trees(trees: Trees) -> _Graph:
    parents = trees.parents()
    tree, child = np.nonzero(parents != np.arange(parents.shape[1]))
    parent, count = parents[tree, child], len(child)
    edge_above = np.full(parents.shape, -1)
    edge_above[tree, child] = np.arange(count)
    above = edge_above[tree, parent]
    inner, top = np.flatnonzero(above >= 0), np.flatnonzero(above < 0)
    # Messages up are numbered first. A root has one child, so what comes up to it goes straight down again.
    order = np.concatenate([[inner, above[inner]], [top, top + count], [above[inner] + count, inner + count]], axis=1)
    copies = 2 * count * np.arange(len(trees.members) * trees.chunks)
    src, dst = (trees.members[:, np.concatenate(ends)].ravel() for ends in ((child, parent), (parent, child)))
    return _Graph(src, dst, np.zeros(len(src), bool), trees.chunks, (order[:, None] + copies[:, None]).reshape(2, -1))


def _exchange(exchange: Exchange) -> _Graph:
    groups, _, inside = exchange.members.shape
    src, dst = exchange.pairs()
    hosts, on_nvlink = exchange.members.reshape(groups, -1), np.tile(src // inside == dst // inside, groups)
    return _Graph(hosts[:, src].ravel(), hosts[:, dst].ravel(), on_nvlink, 1, np.zeros((2, 0), np.int64))


def _graph(part: Part) -> _Graph:
    return _ring(part) if isinstance(part, Ring) else _trees(part) if isinstance(part, Trees) else _exchange(part)


def collective_messages(schedule: Schedule, hosts: int, reconnect: bool) -> Messages:
    """Each stage ends in an empty message a host, which waits for all that the host is sent, and starts its next."""
    src, dst, sizes, on_nvlink, connections, edges = ([] for _ in range(6))
    first, first_connection, all_hosts = 0, 0, np.arange(hosts)
    for (part,) in schedule.stages:
        graph = _graph(part)
        count = len(graph.src) * graph.repeats
        own_src, own_dst = np.tile(graph.src, graph.repeats), np.tile(graph.dst, graph.repeats)
        edges += [first + graph.edges]
        if first:
            edges += [np.stack([first - hosts + own_src, first + np.arange(count)])]
        edges += [np.stack([first + np.arange(count), first + count + own_dst])]
        src += [own_src, all_hosts]
        dst += [own_dst, all_hosts]
        sizes += [np.full(count, part.message_bytes), np.zeros(hosts, np.int64)]
        on_nvlink += [np.tile(graph.on_nvlink, graph.repeats), np.ones(hosts, bool)]
        own_connections = count if reconnect else len(graph.src)
        connections += [first_connection + np.arange(count) % own_connections]
        connections += [np.full(hosts, first_connection + own_connections)]
        first, first_connection = first + count + hosts, first_connection + own_connections + 1
    columns = [np.concatenate(column) for column in (src, dst, sizes, on_nvlink, connections)]
    return Messages(*columns[:3], np.zeros(first), *columns[3:], np.concatenate(edges, axis=1))
