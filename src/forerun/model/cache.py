"""What generation keeps of each sequence: keys and values for attention, and a state for each recurrence.

Each sequence has a slot, and the running sequences fill the first slots, so a decoding step reads one dense block and
gathers nothing. The price is that every slot has room for the longest sequence, and that a shared prefix is copied.
"""

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forerun.model.kernels.decode_attention import SeenKeys, decode_attention
from forerun.model.masks import Mask, strip_mask
from forerun.model.visibility import Visibility, first_visible_keys


class PrefillSegment(NamedTuple):
    """Consecutive tokens of one sequence. It may be empty, and then only copies a slot."""

    slot: int
    start: int  # the position of its first token
    ids: list[int]
    source: int | None = None  # the slot that holds the tokens before it, if not its own


@dataclass
class Prefill:
    """A forward pass over one row of segments, which extend their slots in this order."""

    segments: list[PrefillSegment]
    masks: dict[tuple[int, int, int], Mask] = field(default_factory=dict)


@dataclass
class Decode:
    """A forward pass over one token for each of the first slots."""

    positions_b: Tensor
    seen_keys: dict[int, SeenKeys] = field(default_factory=dict)  # by the tokens that a layer has room for


class Cache:
    def __init__(self, slots: int, capacity_tokens: int) -> None:
        self.slots = slots
        self.capacity_tokens = capacity_tokens
        self.by_layer: dict[int, Any] = {}
        self.stores: list[SlotTensors] = []
        self.prefilled_layers = 0  # any later ones keep nothing of their own
        self.step: Prefill | Decode = Prefill([])

    def copy(self, source: int, target: int, tokens: int) -> None:
        for store in self.stores:
            store.copy(source, target, tokens)

    def resize(self, slots: int, capacity_tokens: int) -> None:
        """What fits is kept. One tensor is copied at a time, so this needs little more than the larger size."""
        self.slots = slots
        self.capacity_tokens = capacity_tokens
        for store in self.stores:
            for index, old in enumerate(store.tensors):
                new = _zeros(store.resized(old.shape), old.dtype, old.device)
                kept = tuple(slice(min(sides)) for sides in zip(old.shape, new.shape, strict=True))
                new[kept] = old[kept]
                store.tensors[index] = new
                del old
            _return_freed_memory()

    def release(self) -> None:
        """Free the memory now. The stores refer back to the cache, so it would wait for the garbage collector."""
        self.stores.clear()
        self.by_layer.clear()
        _return_freed_memory()


def _return_freed_memory() -> None:
    """A GPU's allocator keeps freed blocks, which suit no other size, and cannot give them up during a capture."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


class SlotTensors(ABC):
    """Tensors whose first dimension is the slot. They are allocated on first use, in the type of what they store."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.tensors: list[Tensor] = []
        cache.stores.append(self)

    @abstractmethod
    def resized(self, size: torch.Size) -> tuple[int, ...]: ...

    @abstractmethod
    def copy(self, source: int, target: int, tokens: int) -> None: ...

    def _segments(self, step: Prefill) -> Iterator[tuple[PrefillSegment, slice]]:
        """Each segment that has tokens, with its place in the row, once its slot holds what comes before it."""
        offset = 0
        for segment in step.segments:
            if segment.source is not None:
                self.copy(segment.source, segment.slot, segment.start)
            if segment.ids:
                yield segment, slice(offset, offset + len(segment.ids))
                offset += len(segment.ids)


class StateCache(SlotTensors):
    """A state of fixed size. A slot is not cleared for a new sequence, since position 0 resets every mixer."""

    def resized(self, size: torch.Size) -> tuple[int, ...]:
        return self.cache.slots, *size[1:]

    def copy(self, source: int, target: int, tokens: int) -> None:
        for state in self.tensors:
            state[target] = state[source]

    def advance(
        self, function: Callable[..., Tensor], size: tuple[int, ...], dtype: torch.dtype, *inputs_bt: Tensor
    ) -> Tensor:
        """Call `function(state_b, *inputs_bt)`, which updates the states in place, and return its output."""
        if not self.tensors:
            self.tensors = [_zeros((self.cache.slots, *size), dtype, inputs_bt[0].device)]
        (states,) = self.tensors
        step = self.cache.step
        if isinstance(step, Decode):
            return function(states[: len(step.positions_b)], *inputs_bt)
        outputs = [
            function(states[segment.slot, None], *(x[:, tokens] for x in inputs_bt))
            for segment, tokens in self._segments(step)
        ]
        return torch.cat(outputs, dim=1)


class KVCache(SlotTensors):
    """Tensors by slot, head, token and channel. Under a window, a new token overwrites the one that has left it."""

    def __init__(self, cache: Cache, window: int) -> None:
        super().__init__(cache)
        self._window = window

    @property
    def is_decoding(self) -> bool:
        return isinstance(self.cache.step, Decode)

    @property
    def _room_tokens(self) -> int:
        return min(self._window or self.cache.capacity_tokens, self.cache.capacity_tokens)

    def resized(self, size: torch.Size) -> tuple[int, ...]:
        return self.cache.slots, size[1], self._room_tokens, size[3]

    def copy(self, source: int, target: int, tokens: int) -> None:
        for stored in self.tensors:
            stored[target, :, :tokens] = stored[source, :, :tokens]

    def _allocate(self, parts_bthd: tuple[Tensor, ...]) -> None:
        if not self.tensors:  # with zeros, since a NaN would pass through a mask
            self.tensors = [_zeros(self.resized(x.transpose(1, 2).shape), x.dtype, x.device) for x in parts_bthd]

    def prefill(self, *parts_1thd: Tensor) -> Iterator[tuple[slice, list[Tensor], Mask]]:
        """Store each part, such as the keys and the values. Yield each segment's place, what it sees, and its mask."""
        self._allocate(parts_1thd)
        step = self.cache.step
        assert isinstance(step, Prefill)
        for segment, tokens in self._segments(step):
            past_tokens = min(segment.start, self._room_tokens - 1)
            seen = [
                _extended(stored[segment.slot].transpose(0, 1), part[0, tokens], segment.start, past_tokens)[None]
                for stored, part in zip(self.tensors, parts_1thd, strict=True)
            ]
            kind = (past_tokens, len(segment.ids), self._window)
            if kind not in step.masks:
                step.masks[kind] = _mask_after(*kind, parts_1thd[0])
            yield tokens, seen, step.masks[kind]

    def append(self, *parts_b1hd: Tensor) -> None:
        """Store one token for each slot."""
        self._allocate(parts_b1hd)
        columns_b111 = self._seen_keys().columns_b111
        for stored, part in zip(self.tensors, parts_b1hd, strict=True):
            part_bh1d = part.transpose(1, 2)
            stored.scatter_(2, columns_b111.expand_as(part_bh1d), part_bh1d)

    def attend(self, q_b1hd: Tensor, sinks_h: Tensor | None, scale: float) -> Tensor:
        """For one token of each slot. The keys are the first part, and the values the last."""
        return decode_attention(q_b1hd, self.tensors[0], self.tensors[-1], self._seen_keys(), sinks_h, scale)

    def _seen_keys(self) -> SeenKeys:
        step = self.cache.step
        assert isinstance(step, Decode)
        room_tokens = self._room_tokens
        if room_tokens not in step.seen_keys:
            step.seen_keys[room_tokens] = SeenKeys(step.positions_b, room_tokens)
        return step.seen_keys[room_tokens]


def _zeros(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu" or 0 in size:
        return torch.zeros(size, dtype=dtype, device=device)
    # Mapped pages are zero, and take neither time nor memory until a token is written to them.
    pages = mmap.mmap(-1, math.prod(size) * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=dtype).view(size)


def _extended(stored_thd: Tensor, new_thd: Tensor, start: int, past_tokens: int) -> Tensor:
    """Store the new tokens, and return them after the last `past_tokens` earlier ones."""
    room_tokens = len(stored_thd)
    end = start + len(new_thd)
    if end <= room_tokens:
        stored_thd[start:end] = new_thd
        return stored_thd[:end]
    columns = torch.arange(start - past_tokens, end, device=new_thd.device) % room_tokens
    seen_thd = torch.cat((stored_thd[columns[:past_tokens]], new_thd))
    stored_thd[columns[-room_tokens:]] = seen_thd[-room_tokens:]
    return seen_thd


def _mask_after(past_tokens: int, tokens: int, window: int, like: Tensor) -> Mask:
    if not past_tokens and not 0 < window < tokens:
        return None
    positions_1t = torch.arange(past_tokens, past_tokens + tokens, device=like.device)[None]
    return strip_mask(
        Visibility(first_visible_keys(positions_1t, window, past_tokens), window, past_tokens), like.dtype
    )
