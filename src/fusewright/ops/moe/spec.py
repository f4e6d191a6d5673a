from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.moe import moe, reference
from fusewright.runtime.spec import Random, Spec, Workload


def inputs(random: Random, rows: int, width: int, hidden: int, experts: int, chosen: int) -> tuple[Any, ...]:
    """x and the router lie on grids that make float32 logits exact, or a near tie could fail a check."""
    x, router = (random(rows, width) * 32).round() / 32, (random.weight(experts, width) * 1024).round() / 1024
    gate, up = (random(experts, hidden, width, scale=width**-0.5) for _ in range(2))
    down = random(experts, width, hidden, scale=hidden**-0.5)
    return x, router, gate, up, down, chosen


def eager(
    x: Tensor, w_router: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, top_k: int, normalize: bool
) -> Tensor:
    """For decoding, with no wait for the host: few tokens gather their experts, and many take every one."""
    ids, weights = reference.route(F.linear(x, w_router), reference.Routing(top_k, normalize=normalize))
    if ids.numel() > len(w_router):
        outputs = (F.silu(x @ w_gate.mT) * (x @ w_up.mT)) @ w_down.mT
        outputs = outputs[ids, torch.arange(len(x), device=x.device)[:, None]]
    else:
        gate, up = (torch.einsum("th,tkih->tki", x, w[ids]) for w in (w_gate, w_up))
        outputs = torch.einsum("tki,tkhi->tkh", F.silu(gate) * up, w_down[ids])
    return (outputs * weights[..., None]).sum(1).to(x.dtype)


def cost(itemsize: int, rows: int, width: int, hidden: int, experts: int, chosen: int) -> tuple[int, int]:
    """For a router that spreads its tokens evenly."""
    num_read = experts * (1 - (1 - chosen / experts) ** rows)
    elements = width * (2 * rows + experts + 3 * hidden * num_read)
    return round(itemsize * elements), 2 * rows * width * (experts + 3 * hidden * chosen)


SPEC = Spec(
    moe,
    dims=("tokens", "hidden_size", "intermediate_size", "experts", "top_k"),
    inputs=inputs,
    cases=((1, 100, 77, 5, 2), (2, 40, 24, 7, 3), (9, 72, 40, 3, 2), (40, 24, 16, 2, 1)),
    workloads=tuple(Workload((rows, 2048, 768, 32, 4)) for rows in (1, 8)),
    cost=cost,
    eager=eager,
    options={"normalize": True},
)
