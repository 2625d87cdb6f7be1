"""Sum each gradient over the ranks that hold the same part of its weight.

This one rule covers replicated data parallelism, the copies of hybrid sharding, and norms and routers under tensor
parallelism. Large gradients leave while backward still runs; small ones go together at its end.
"""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from forerun.parallel.axis import Traffic
from forerun.parallel.pieces import Piece

_LARGE_VALUES = 2**17


class CopySums:
    def __init__(self, pieces: list[Piece], traffic: Traffic) -> None:
        self.last_micro_batch = False
        self._traffic = traffic
        self._under_way: list[Any] = []
        self._small: dict[tuple[int, ...], list[Piece]] = defaultdict(list)
        for piece in pieces:
            if piece.copies.size > 1 and piece.box.values >= _LARGE_VALUES:
                piece.parameter.register_post_accumulate_grad_hook(partial(self._start, piece))
            elif piece.copies.size > 1 and piece.box.values:
                self._small[piece.copies.ranks].append(piece)

    def _start(self, piece: Piece, _: Tensor) -> None:
        if self.last_micro_batch:
            self._under_way.append(piece.copies.start_sum_(piece.grad))

    def finish(self) -> None:
        for pieces in self._small.values():
            grads = [piece.grad for piece in pieces]
            sums = pieces[0].copies.sum_(torch.cat([grad.flatten() for grad in grads]))
            for grad, total in zip(grads, sums.split([grad.numel() for grad in grads]), strict=True):
                grad.copy_(total.view_as(grad))
        while self._under_way:
            with self._traffic.exchange():
                self._under_way.pop().wait()
