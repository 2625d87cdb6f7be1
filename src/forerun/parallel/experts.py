"""Expert parallelism: rows travel to their expert's rank and back, by all-to-all.

Sizes differ with the routing, so the host waits for the counts once a layer.
"""

from functools import partial

import torch
from torch import Tensor

from forerun.model.kernels.experts import combine, dispatch, sort_by_expert
from forerun.model.moe import Experts
from forerun.parallel.axis import Axis, exchanged


def apply_expert_parallel(experts: Experts, ep: Axis) -> None:
    run_own = experts.forward

    @torch.compiler.disable
    def run_everywhere(x_rd: Tensor, weights_r: Tensor, counts_e: Tensor) -> Tensor:
        asked = counts_e.view(ep.size, -1)
        arriving = ep.all_to_all(asked, [1] * ep.size, [1] * ep.size)
        sent_rows, received_rows = torch.stack((asked, arriving)).sum(2).tolist()
        out = partial(ep.all_to_all, send_rows=sent_rows, receive_rows=received_rows)
        home = partial(ep.all_to_all, send_rows=received_rows, receive_rows=sent_rows)
        # Rows arrive by sender and then by expert.
        own_experts = torch.arange(arriving.shape[1], device=x_rd.device).repeat(ep.size)
        routes = sort_by_expert(
            own_experts.repeat_interleave(arriving.flatten(), output_size=sum(received_rows))[:, None]
        )
        x_rd, weights_r = exchanged(x_rd, out, home), exchanged(weights_r, out, home)
        y_rd = run_own(dispatch(x_rd, routes), weights_r[routes.choices_r], arriving.sum(0))
        return exchanged(combine(y_rd, routes), home, out)

    experts.forward = run_everywhere  # type: ignore[method-assign]
