"""Passes over the millions of entries of a route matrix, without the copies that numpy would make."""

from forerun.fabric.compiled import entry
from forerun.fabric.wiring import Floats, Ints


@entry
def count(streams: Ints, counts: Ints) -> None:
    for index in range(len(streams)):
        counts[streams[index]] += 1


@entry
def place(
    streams: Ints, resources: Ints, shares: Floats, next_entry: Ints, to_resources: Ints, to_shares: Floats
) -> None:
    for index in range(len(streams)):
        position = next_entry[streams[index]]
        to_resources[position], to_shares[position] = resources[index], shares[index]
        next_entry[streams[index]] += 1


@entry
def add_loads(streams: Ints, resources: Ints, shares: Floats, stream_bytes: Floats, resource_bytes: Floats) -> None:
    for index in range(len(streams)):
        resource_bytes[resources[index]] += stream_bytes[streams[index]] * shares[index]
