"""The event loop."""

from typing import Any

import numpy as np

from forerun.fabric.compiled import entry, kernel
from forerun.fabric.packet import calendar, paths, ports, receiver, sender
from forerun.fabric.packet.state import (
    ACK,
    ACK_AGAIN,
    BUCKETS,
    CHUNK_EVENTS,
    DATA,
    HOLD_EXPIRED,
    NACK,
    NONE,
    NVLINK_DONE,
    PROBE,
    SEND,
    START,
    TIMEOUT,
    State,
)

DONE, REACHED, PAUSED, NEEDS_ROOM = range(4)
_CHUNKS_A_CALL = 40_000


@kernel
def _handle(state: State, event: Any) -> None:
    kind = event.kind
    if kind == DATA:
        if not ports.cross(state, event):
            return
        if event.hop < state.routes[event.flow].links:
            ports.forward(state, event)
        else:
            receiver.receive(state, event)
    elif kind == SEND:
        sender.on_send(state, event)
    elif kind == PROBE:
        paths.on_probe(state, event)
    elif not state.senders[event.flow].is_over:
        if kind == ACK:
            sender.on_ack(state, event)
        elif kind == NACK:
            sender.on_nack(state, event)
        elif kind == TIMEOUT:
            sender.on_timeout(state, event)
        elif kind == HOLD_EXPIRED:
            receiver.on_hold_expired(state, event)
        elif kind == ACK_AGAIN:
            sender.on_ack_again(state, event)
        elif kind == START:
            sender.on_start(state, event)
        elif kind == NVLINK_DONE:
            sender.finish(state, event)
        sender.wake(state, event.flow, event.time)


@kernel
def _next_start_ns(state: State) -> float:
    position = state.tally[0].next_start
    return (
        float(state.messages[state.start_order[position]].started_at) if position < len(state.start_order) else np.inf
    )


@entry
def advance(state: State, until_ns: float) -> int:
    """Runs up to a time, and returns early so that Python can show progress, hear Ctrl-C or find more room."""
    settings, tally = state.settings[0], state.tally[0]
    for _ in range(_CHUNKS_A_CALL):
        next_start_ns = _next_start_ns(state)
        if tally.under_way == 0 and next_start_ns == np.inf:
            return DONE
        lacks_places = tally.fresh_place + settings.spare_places > len(state.places)
        if lacks_places or tally.chunks_used + settings.spare_chunks > len(state.chunks):
            return NEEDS_ROOM
        if tally.bucket == BUCKETS:
            if min(tally.overflow_from, next_start_ns) == np.inf:
                return DONE
            calendar.begin_lap(state, next_start_ns)
        bucket_begins_ns = tally.lap_start + tally.bucket * settings.bucket_ns
        if bucket_begins_ns >= until_ns:
            return REACHED
        if next_start_ns <= bucket_begins_ns + settings.bucket_ns:
            calendar.schedule(state, START, state.start_order[tally.next_start], next_start_ns)
            tally.next_start += 1
            tally.under_way += 1
            continue
        chunk = calendar.take_chunk(state, tally.bucket)
        if chunk == NONE:
            tally.bucket += 1
            continue
        for slot in range(chunk * CHUNK_EVENTS, chunk * CHUNK_EVENTS + state.chunks[chunk].count):
            _handle(state, state.events[slot])
        calendar.release_chunk(state, chunk)
    return PAUSED
