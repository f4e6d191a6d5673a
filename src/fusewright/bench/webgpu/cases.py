"""For each method of the engine: its reference, and inputs on both sides of every dispatch threshold.

Where Triton has the same op, the reference is that op's own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright import ops
from fusewright.runtime.spec import Random, Shape


@dataclass(frozen=True)
class Method:
    reference: Callable[..., Any]
    dims: tuple[str, ...]
    inputs: Callable[..., tuple[Any, ...]]  # (random, *shape) to its arguments
    shapes: Sequence[Shape]
    options: Mapping[str, Any] = field(default_factory=dict)
    gradients: int = 0  # how many of the leading float arguments `<name>_backward` serves
    updates: tuple[int, ...] = ()  # the arguments that it changes in place


def _like(name: str, **changes: Any) -> Method:
    spec = ops.specs()[name]
    own = {"reference": spec.op, "dims": spec.dims, "inputs": spec.inputs, "options": spec.options}
    return Method(**{**own, "shapes": spec.cases, **changes})


def _alike(reference: Callable[..., Any], count: int, **more: Any) -> Method:
    def inputs(random: Random, rows: int, width: int) -> tuple[Tensor, ...]:
        return tuple(random(rows, width, scale=3.0) for _ in range(count))

    return Method(reference, ("rows", "width"), inputs, ((1, 1), (3, 77), (2, 1028), (2, 8200)), **more)


def _labels(random: Random, count: int, rows: int) -> Tensor:
    return random.labels(count, rows).int()


def _bytes(random: Random, rows: int, width: int) -> Tensor:
    return random.labels(rows * width, 256).to(torch.uint8).view(rows, width)


def _conv1d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    taps = weight.shape[1]
    return F.conv1d(F.pad(x, ((taps - 1) // 2, taps // 2)), weight[:, None], bias, groups=len(weight))


def _affine(q: Tensor, scale: Tensor, offset: Tensor, group_size: int) -> Tensor:
    scale, offset = (x.repeat_interleave(group_size, -1)[..., : q.shape[-1]] for x in (scale, offset))
    return q * scale + offset


def _sgd(param: Tensor, grad: Tensor, **options: Any) -> Tensor:
    (param := param.clone()).grad = grad
    torch.optim.SGD([param], **options).step()
    return param


def _adamw(
    param: Tensor, grad: Tensor, first: Tensor, second: Tensor, step: int, **options: Any
) -> tuple[Tensor, ...]:
    param, first, second = param.clone(), first.clone(), second.clone()
    param.grad, optimizer = grad, torch.optim.AdamW([param], **options)
    optimizer.state[param] = {"step": torch.tensor(step - 1.0), "exp_avg": first, "exp_avg_sq": second}
    optimizer.step()
    return param, first, second


def _clip(grad: Tensor, max_norm: float) -> Tensor:
    return grad * (max_norm / (grad.norm() + 1e-6)).clamp(max=1)


def methods() -> dict[str, Method]:
    table, projections = ((1, 1), (7, 33), (70, 260)), ((1, 77, 9), (5, 136, 70), (70, 72, 130))
    return {
        "add": _alike(torch.add, 2, gradients=2),
        "sub": _alike(torch.sub, 2, gradients=2),
        "mul": _alike(torch.mul, 2, gradients=2),
        "relu": _alike(F.relu, 1, gradients=1),
        "silu": _alike(F.silu, 1, gradients=1),
        "swiglu": _alike(ops.swiglu, 2, gradients=2),
        "matmul": Method(
            torch.matmul,
            ("batch", "m", "k", "n"),
            lambda random, batch, m, k, n: (random(batch, m, k), random(batch, k, n)),
            ((1, 1, 1, 1), (2, 70, 33, 67), (24, 132, 20, 136)),
            gradients=2,
        ),
        "qkv_projection": _like("qkv_projection", shapes=((1, 77, 9, 3), (5, 136, 70, 20), (70, 72, 130, 8))),
        "gate_up_swiglu": _like("gate_up_swiglu", shapes=projections),
        "linear_gelu": _like("linear_gelu", shapes=projections),
        "embedding": Method(
            F.embedding,
            ("tokens", "rows", "width"),
            lambda random, tokens, rows, width: (_labels(random, tokens, rows), random(rows, width)),
            ((9, 4, 7), (70, 50, 264)),
            gradients=1,
        ),
        "conv1d": Method(
            _conv1d,
            ("batch", "channels", "length", "taps"),
            lambda random, batch, c, length, taps: (random(batch, c, length), random(c, taps), random(c)),
            ((1, 1, 2, 5), (2, 5, 77, 4)),
        ),
        "rms_norm": _like("rms_norm", shapes=((3, 77), (300, 8), (2, 8200)), gradients=2),
        "add_rms_norm": _like("add_rms_norm", shapes=((3, 77), (2, 8200)), gradients=3),
        "softmax": _alike(lambda x: x.softmax(-1), 1, gradients=1),
        "rope": _like("rope", gradients=2),
        "top_k": _like("top_k"),
        "attention": _like("attention", shapes=((1, 2, 1, 150, 70, 80), (2, 4, 2, 19, 140, 6)), gradients=3),
        "mse_loss": _alike(F.mse_loss, 2, gradients=2),
        "cross_entropy": Method(
            ops.cross_entropy,
            ("rows", "classes"),
            lambda random, rows, classes: (random(rows, classes, scale=3.0), _labels(random, rows, classes)),
            ((3, 77), (5, 8200)),
            gradients=1,
        ),
        "dequantize_u8": Method(
            lambda q, scale, zero_point: (q.float() - zero_point) * scale,
            ("rows", "width"),
            lambda random, rows, width: (_bytes(random, rows, width),),
            table,
            {"scale": 0.125, "zero_point": 128},
        ),
        "affine_dequantize": Method(
            _affine,
            ("rows", "width"),
            lambda random, rows, width: (_bytes(random, rows, width), *random(2, rows, (width + 31) // 32)),
            table,
            {"group_size": 32},
        ),
        "sgd_update": _alike(_sgd, 2, options={"lr": 0.1, "weight_decay": 0.2}, updates=(0,)),
        "adamw_update": Method(
            _adamw,
            ("rows", "width"),
            lambda random, *shape: (*random(3, *shape), random(*shape).square(), 3),
            table,
            {"lr": 0.1},
            updates=(0, 2, 3),
        ),
        "grad_norm": _alike(torch.linalg.vector_norm, 1),
        "clip_grad_norm": _alike(_clip, 1, options={"max_norm": 30.0}, updates=(0,)),
        "grad_accumulate": _alike(
            lambda total, grad, scale: total + scale * grad, 2, options={"scale": 0.3}, updates=(0,)
        ),
        "grad_scale": _alike(lambda grad, scale: scale * grad, 1, options={"scale": 0.3}, updates=(0,)),
        "copy": _alike(lambda src, dst: src, 2, updates=(1,)),
    }
