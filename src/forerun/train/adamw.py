"""AdamW through PyTorch's fused kernel, which also divides the gradients and skips a step that is not finite."""

import sys
from collections.abc import Iterator

from torch import Tensor
from torch.optim.adamw import adamw

from forerun.counts.memory import UPDATE_CHUNK_VALUES
from forerun.parallel.pieces import Piece
from forerun.train.muon import Rates
from forerun.train.residence import Residence, Slice, slices_of

ADAM_EPS = 1e-8


def _batches(pieces: list[Piece], moments: list[tuple[Tensor, ...]]) -> Iterator[list[Slice]]:
    """On the device, all go at once."""
    most = UPDATE_CHUNK_VALUES[pieces[0].resident.device.type] if pieces[0].on_host else sys.maxsize
    batch: list[Slice] = []
    batch_values = 0
    for piece, kept in zip(pieces, moments, strict=True):
        for one in slices_of(piece, kept, (-1,), min(most, piece.box.values)) if piece.box.values else ():
            if batch_values + len(one.value) > most:
                yield batch
                batch, batch_values = [], 0
            batch.append(one)
            batch_values += len(one.value)
    if batch:
        yield batch


def adamw_update(
    pieces: list[Piece],
    moments: list[tuple[Tensor, ...]],
    residence: Residence,
    rates: Rates,
    grad_divisor: Tensor,
    finite: Tensor,
    updates_before: Tensor,
) -> None:
    for batch in residence.visit(list(_batches(pieces, moments))):
        device = batch[0].value.device
        adamw(
            [one.value for one in batch],
            [one.grad for one in batch],
            [one.moments[0] for one in batch],
            [one.moments[1] for one in batch],
            [],
            list(updates_before.to(device).repeat(len(batch))),
            fused=True,
            grad_scale=grad_divisor.to(device),
            found_inf=(~finite).float().to(device),
            amsgrad=False,
            beta1=rates.momentum,
            beta2=rates.beta2,
            lr=rates.lr,
            weight_decay=rates.weight_decay,
            eps=ADAM_EPS,
            maximize=False,
        )
