"""Training a physics-informed network: 64 frequencies, 4 layers of 64, and 2 outputs, in float32."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.bench import pinn_hessian
from fusewright.bench.harness import Benchmark, fresh_compiler, verify, with_backward
from fusewright.bench.results import Job, Result
from fusewright.nn import FourierMLP
from fusewright.ops.fourier_derivatives import fourier_derivatives
from fusewright.ops.fourier_derivatives.spec import eager as recurrence
from fusewright.ops.fourier_features.spec import eager as plain_features
from fusewright.runtime.backend import uses_kernels

NAME = "pinn"


class Loss(NamedTuple):
    compute: Callable[[Tensor], Tensor]  # from the inputs
    parameters: list[Tensor]


def jobs(_: torch.dtype, device: torch.device, baselines: bool) -> list[Job]:
    cases = [(1024, True), (65_536, False)][: 2 if device.type == "cuda" else 1]
    return [
        Job(f"pinn, {points} points", partial(_time, points, step, device, baselines))
        for points, step in cases
    ] + pinn_hessian.jobs(device, baselines)


def _residual(u: Tensor, d2u: Tensor) -> Tensor:
    return (u + 1e-3 * d2u[..., 0]).square().mean()


def _recurrence_loss(*args: Tensor) -> Tensor:
    u, _, d2u = recurrence(*args)
    return _residual(u, d2u)


def _nested_autograd_loss(points: Tensor, b: Tensor, *layers: Tensor) -> Tensor:
    x = points.detach().requires_grad_()
    u = plain_features(x, b)
    for i in range(0, len(layers), 2):
        u = F.linear(u.tanh() if i else u, *layers[i : i + 2])
    derivatives = [torch.autograd.grad(output.sum(), x, create_graph=True)[0] for output in u.unbind(-1)]
    return _residual(
        u, torch.stack([torch.autograd.grad(du.sum(), x, create_graph=True)[0] for du in derivatives], 1)
    )


def _with_weights(function: Callable[..., Tensor], weights: list[Tensor], points: Tensor) -> Tensor:
    return function(points, *weights)


def losses(x: Tensor, baselines: bool) -> dict[str, Loss]:
    """Each implementation has its own copy of the same network."""
    torch.manual_seed(0)
    model = FourierMLP(1, 2, device=x.device)
    b, layers = model.features.b, list(model.parameters())
    verify("FourierMLP.derivatives", fourier_derivatives, x, b, *layers)

    def ours(points: Tensor) -> Tensor:
        result = model.derivatives(points)
        return _residual(result.u, result.d2u)

    by_name = {"ours": Loss(ours, list(model.parameters()))}
    if baselines:
        hidden = [t for pair in zip(model.hidden_weight, model.hidden_bias, strict=True) for t in pair]
        unstacked = [model.first_weight, model.first_bias, *hidden, model.last_weight, model.last_bias]
        for name, function, tensors in (
            ("eager", _nested_autograd_loss, unstacked),
            ("compiled", partial(fresh_compiler(), _recurrence_loss), layers),
        ):
            copies = [tensor.detach().clone().requires_grad_() for tensor in tensors]
            by_name[name] = Loss(partial(_with_weights, function, [b, *copies]), copies)
    return by_name


def _step(loss: Callable[[], Tensor], optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    loss().backward()
    optimizer.step()


def _time(points: int, whole_step: bool, device: torch.device, baselines: bool) -> list[Result]:
    on_gpu, fused = device.type == "cuda", uses_kernels(NAME, device, torch.float32)
    x = torch.linspace(0, 1, points, device=device)[:, None]
    passes = {}
    for name, (loss, parameters) in losses(x, baselines).items():
        if whole_step:
            optimizer = torch.optim.Adam(parameters, fused=True, capturable=on_gpu)
            passes[name] = [partial(_step, partial(loss, x), optimizer)] * 16
        else:
            passes[name] = [partial(with_backward, partial(loss, x), parameters, None)] * 4
    case = f"{points} points, {'training step' if whole_step else 'loss and gradients'}"
    return Benchmark(NAME, case, device, True, note="" if fused else "reference path").run(passes)
