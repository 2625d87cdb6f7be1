"""The head and its cross-entropy, a chunk of tokens at a time, so that all the logits never exist at once.

Gradients are made in the forward pass while a chunk's logits are at hand. Nothing is recomputed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from forerun.counts.memory import logits_chunk_rows
from forerun.model.kernels import hand_tuned
from forerun.model.kernels.matmul import times_transposed, weight_gradient

# From logits and targets: each token's loss, and its gradient with respect to the logits.
SoftmaxLoss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
# For some of the tokens: the distribution to learn less the true token's, which changes the gradient and not the loss.
TargetShift = Callable[[slice], Tensor]


def softmax_loss(logits_nv: Tensor, targets_n: Tensor) -> tuple[Tensor, Tensor]:
    """May overwrite the logits."""
    target_logits = logits_nv.gather(1, targets_n[:, None])[:, 0].float()
    if hand_tuned(logits_nv):
        top = logits_nv.amax(1)
        probabilities = torch.softmax(logits_nv, 1, out=logits_nv)
        # The largest probability gives the normaliser with no second exponential, and cannot underflow.
        losses = top - probabilities.amax(1).log() - target_logits
        return losses, probabilities.scatter_add_(1, targets_n[:, None], losses.new_full((len(losses), 1), -1))
    normaliser = logits_nv.float().logsumexp(1)
    is_target = torch.arange(logits_nv.shape[1], device=logits_nv.device) == targets_n[:, None]
    gradient = (logits_nv - normaliser[:, None]).exp() - is_target.float()
    return normaliser - target_logits, gradient.to(logits_nv.dtype)


def _chunks(hidden_nd: Tensor, vocab: int) -> list[slice]:
    most_rows = logits_chunk_rows(vocab, hidden_nd.is_cuda and torch.is_grad_enabled())
    return [slice(start, start + most_rows) for start in range(0, len(hidden_nd), most_rows)]


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden_nd: Tensor,
        master_vd: Tensor,
        targets_n: Tensor,
        loss_of: SoftmaxLoss,
        chunks: list[slice],
        shift: TargetShift | None,
    ) -> Tensor:
        weight_vd = master_vd.to(hidden_nd.dtype)
        counted_n, targets_n = targets_n >= 0, targets_n.clamp(min=0)
        # Zeroing a padded token's narrow state is cheaper than zeroing its wide row of logits.
        hidden_nd = hidden_nd * counted_n[:, None]
        grad_hidden, grad_weight, losses = torch.empty_like(hidden_nd), None, []
        for rows in chunks:
            chunk_losses, grad_logits = loss_of(times_transposed(hidden_nd[rows], weight_vd), targets_n[rows])
            losses.append(chunk_losses)
            if shift:
                grad_logits -= shift(rows)
            torch.mul(times_transposed(grad_logits, weight_vd.T), counted_n[rows, None], out=grad_hidden[rows])
            part = weight_gradient(grad_logits, hidden_nd[rows])
            grad_weight = part.float() if grad_weight is None else grad_weight.add_(part)
            del grad_logits, part
        ctx.gradients = grad_hidden, grad_weight
        return (torch.cat(losses) * counted_n).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor, None, None, None, None]:
        grad_hidden, grad_weight = ctx.gradients
        del ctx.gradients
        return grad_hidden.mul_(scale), grad_weight.mul_(scale), None, None, None, None


def head_loss(
    hidden: Tensor,
    weight_vd: Tensor,
    targets: Tensor,
    loss_of: SoftmaxLoss = softmax_loss,
    vocab: int | None = None,
    shift: TargetShift | None = None,
) -> Tensor:
    """The summed cross-entropy of the targets that are not negative. `vocab` sizes the chunks, if not the weight."""
    hidden_nd, targets_n = hidden.flatten(0, -2), targets.flatten()
    chunks = _chunks(hidden_nd, vocab or len(weight_vd))
    if torch.is_grad_enabled():
        loss: Tensor = _HeadLoss.apply(hidden_nd, weight_vd, targets_n, loss_of, chunks, shift)
        return loss
    weight_vd = weight_vd.to(hidden.dtype)
    losses = [loss_of(times_transposed(hidden_nd[rows], weight_vd), targets_n[rows].clamp(min=0))[0] for rows in chunks]
    return (torch.cat(losses) * (targets_n >= 0)).sum()
