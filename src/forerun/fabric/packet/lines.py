"""First-in, first-out lines of numbers, in one pool: the flows that wait at a NIC, and the packets to resend."""

from typing import Any

from forerun.fabric.compiled import kernel
from forerun.fabric.packet.state import NONE, State


@kernel
def join(state: State, line: Any, number: int) -> None:
    tally = state.tally[0]
    place = tally.free_place
    if place == NONE:
        place = tally.fresh_place
        tally.fresh_place += 1
    else:
        tally.free_place = state.places[place].next
    state.places[place].number, state.places[place].next = number, NONE
    if line.first == NONE:
        line.first = place
    else:
        state.places[line.last].next = place
    line.last = place


@kernel
def take_first(state: State, line: Any) -> int:
    tally, place = state.tally[0], line.first
    line.first = state.places[place].next
    state.places[place].next, tally.free_place = tally.free_place, place
    return int(state.places[place].number)
