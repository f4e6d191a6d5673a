"""The Laplacian and the Hessian of `FourierMLP(3, 3)` in float32, with the gradients of its weights."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.bench.harness import Benchmark, fresh_compiler, verify, with_backward
from fusewright.bench.results import Job, Result
from fusewright.nn import FourierMLP
from fusewright.ops.fourier_derivatives import fourier_derivatives
from fusewright.ops.fourier_derivatives.reference import linear_layers
from fusewright.ops.fourier_derivatives.spec import eager as recurrence
from fusewright.ops.fourier_features.spec import eager as plain_features
from fusewright.runtime.backend import uses_kernels

NAME = "pinn"


def jobs(device: torch.device, baselines: bool) -> list[Job]:
    points = 65_536 if device.type == "cuda" else 256
    return [
        Job(f"pinn, {kind}, {points} points", partial(_time, kind, points, device, baselines))
        for kind in ("Laplacian", "Hessian")
    ]


def _nested_autograd(points: Tensor, b: Tensor, *layers: Tensor, hessian: bool) -> tuple[Tensor, ...]:
    def jacobian(y: Tensor) -> Tensor:
        rows = [torch.autograd.grad(part.sum(), x, create_graph=True)[0] for part in y.flatten(1).unbind(1)]
        return torch.stack(rows, 1).view(*y.shape, -1)

    x = points.detach().requires_grad_()
    u = plain_features(x, b)
    for i, layer in enumerate(linear_layers(layers)):
        u = F.linear(u.tanh() if i else u, *layer)
    d2u = jacobian(du := jacobian(u))
    return u, du, d2u if hessian else d2u.diagonal(dim1=-2, dim2=-1)


def _loss(derivatives: Callable[..., tuple[Tensor, ...]], *args: Tensor, hessian: bool) -> Tensor:
    u, _, d2u = derivatives(*args, hessian=hessian)
    return (u + 1e-3 * d2u.flatten(2).sum(2)).square().mean()


def _time(kind: str, points: int, device: torch.device, baselines: bool) -> list[Result]:
    torch.manual_seed(0)
    model, x, hessian = (
        FourierMLP(3, 3, device=device),
        torch.rand(points, 3, device=device),
        kind == "Hessian",
    )
    layers, fused = list(model.parameters()), uses_kernels(NAME, device, torch.float32)
    args = (x, model.features.b, *layers)
    verify("FourierMLP.derivatives", fourier_derivatives, *args, hessian=hessian)

    def ours(*_: Tensor, hessian: bool) -> tuple[Tensor, ...]:
        found = model.derivatives(x, hessian=hessian)
        return found.u, found.du, found.d2u if found.hessian is None else found.hessian

    losses = {"ours": partial(_loss, ours)}
    if baselines:
        losses["eager"] = partial(_loss, _nested_autograd)
        losses["compiled"] = partial(fresh_compiler(), _loss, recurrence)
    passes = {
        name: [partial(with_backward, partial(loss, *args, hessian=hessian), layers, None)] * 2
        for name, loss in losses.items()
    }
    case = f"{points} points in 3-D, {kind} and gradients"
    return Benchmark(NAME, case, device, True, note="" if fused else "reference path").run(passes)
