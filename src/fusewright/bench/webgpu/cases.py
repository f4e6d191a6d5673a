"""For each method of the engine: its reference, and inputs on both sides of every dispatch threshold.

Where Triton has the same op, the reference is that op's own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
    inputs: Callable[..., tuple[Any, ...]]  # makes its arguments from (random, *shape)
    shapes: Sequence[Shape]
    options: Mapping[str, Any] = field(default_factory=dict)
    gradients: int = 0  # how many leading float arguments get a gradient from `<name>_backward`
    updates: tuple[int, ...] = ()  # indices of the arguments that it updates in place


def _from_spec(name: str, **overrides: Any) -> Method:
    spec = ops.specs()[name]
    return replace(Method(spec.op, spec.dims, spec.inputs, spec.cases, spec.options), **overrides)


def _same_shape(reference: Callable[..., Any], num_inputs: int, **fields: Any) -> Method:
    """A method whose inputs all have one shape, `[rows, width]`."""

    def inputs(random: Random, rows: int, width: int) -> tuple[Tensor, ...]:
        return tuple(random(rows, width, scale=3.0) for _ in range(num_inputs))

    return Method(reference, ("rows", "columns"), inputs, ((1, 1), (3, 77), (2, 1028), (2, 8200)), **fields)


def _labels(random: Random, count: int, num_classes: int) -> Tensor:
    return random.labels(count, num_classes).int()


def _bytes(random: Random, rows: int, width: int) -> Tensor:
    return random.labels(rows * width, 256).to(torch.uint8).view(rows, width)


def _conv1d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    taps = weight.shape[1]
    return F.conv1d(F.pad(x, ((taps - 1) // 2, taps // 2)), weight[:, None], bias, groups=len(weight))


def _affine_dequantize(q: Tensor, scale: Tensor, offset: Tensor, group_size: int) -> Tensor:
    scale, offset = (x.repeat_interleave(group_size, -1)[..., : q.shape[-1]] for x in (scale, offset))
    return q * scale + offset


def _sgd(param: Tensor, grad: Tensor, **options: Any) -> Tensor:
    (param := param.clone()).grad = grad
    torch.optim.SGD([param], **options).step()
    return param


def _adamw(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: int, **options: Any
) -> tuple[Tensor, ...]:
    param, exp_avg, exp_avg_sq = param.clone(), exp_avg.clone(), exp_avg_sq.clone()
    param.grad, optimizer = grad, torch.optim.AdamW([param], **options)
    optimizer.state[param] = {"step": torch.tensor(step - 1.0), "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    optimizer.step()
    return param, exp_avg, exp_avg_sq


def _clip_grad_norm(grad: Tensor, max_norm: float) -> Tensor:
    return grad * (max_norm / (grad.norm() + 1e-6)).clamp(max=1)


def methods() -> dict[str, Method]:
    matrix_shapes = ((1, 1), (7, 33), (70, 260))
    linear_shapes = ((1, 77, 9), (5, 136, 70), (70, 72, 130))
    return {
        "add": _same_shape(torch.add, 2, gradients=2),
        "sub": _same_shape(torch.sub, 2, gradients=2),
        "mul": _same_shape(torch.mul, 2, gradients=2),
        "relu": _same_shape(F.relu, 1, gradients=1),
        "silu": _same_shape(F.silu, 1, gradients=1),
        "tanh": _same_shape(torch.tanh, 1, gradients=1),
        "gelu": _same_shape(F.gelu, 1, gradients=1),
        "sum": _same_shape(torch.sum, 1, options={"dim": -1}, gradients=1),
        "swiglu": _same_shape(ops.swiglu, 2, gradients=2),
        "matmul": Method(
            torch.matmul,
            ("batch", "m", "k", "n"),
            lambda random, batch, m, k, n: (random(batch, m, k), random(batch, k, n)),
            ((1, 1, 1, 1), (2, 70, 33, 67), (24, 132, 20, 136)),
            gradients=2,
        ),
        "qkv_projection": _from_spec(
            "qkv_projection", shapes=((1, 77, 9, 3), (5, 136, 70, 20), (70, 72, 130, 8)), gradients=7
        ),
        "gate_up_swiglu": _from_spec("gate_up_swiglu", shapes=linear_shapes, gradients=3),
        "linear_gelu": _from_spec("linear_gelu", shapes=linear_shapes, gradients=3),
        "embedding": Method(
            F.embedding,
            ("tokens", "rows", "columns"),
            lambda random, tokens, rows, width: (_labels(random, tokens, rows), random(rows, width)),
            ((9, 4, 7), (70, 50, 264)),
            gradients=1,
        ),
        "conv1d": Method(
            _conv1d,
            ("batch", "channels", "length", "kernel_size"),
            lambda random, batch, c, length, taps: (random(batch, c, length), random(c, taps), random(c)),
            ((1, 1, 2, 5), (2, 5, 77, 4)),
            gradients=3,
        ),
        "rms_norm": _from_spec("rms_norm", shapes=((3, 77), (300, 8), (2, 8200)), gradients=2),
        "add_rms_norm": _from_spec("add_rms_norm", shapes=((3, 77), (2, 8200)), gradients=3),
        "softmax": _same_shape(lambda x: x.softmax(-1), 1, gradients=1),
        "rope": _from_spec("rope", gradients=2),
        "top_k": _from_spec("top_k"),
        "attention": _from_spec(
            "attention", shapes=((1, 2, 1, 150, 70, 80), (2, 4, 2, 19, 140, 6)), gradients=3
        ),
        "mse_loss": _same_shape(F.mse_loss, 2, gradients=2),
        "cross_entropy": Method(
            ops.cross_entropy,
            ("rows", "classes"),
            lambda random, rows, classes: (random(rows, classes, scale=3.0), _labels(random, rows, classes)),
            ((3, 77), (5, 8200)),
            gradients=1,
        ),
        "dequantize_u8": Method(
            lambda q, scale, zero_point: (q.float() - zero_point) * scale,
            ("rows", "columns"),
            lambda random, rows, width: (_bytes(random, rows, width),),
            matrix_shapes,
            {"scale": 0.125, "zero_point": 128},
        ),
        "affine_dequantize": Method(
            _affine_dequantize,
            ("rows", "columns"),
            lambda random, rows, width: (_bytes(random, rows, width), *random(2, rows, (width + 31) // 32)),
            matrix_shapes,
            {"group_size": 32},
        ),
        "sgd_update": _same_shape(_sgd, 2, options={"lr": 0.1, "weight_decay": 0.2}, updates=(0,)),
        "adamw_update": Method(
            _adamw,
            ("rows", "columns"),
            lambda random, *shape: (*random(3, *shape), random(*shape).square(), 3),
            matrix_shapes,
            {"lr": 0.1},
            updates=(0, 2, 3),
        ),
        "grad_norm": _same_shape(torch.linalg.vector_norm, 1),
        "clip_grad_norm": _same_shape(_clip_grad_norm, 1, options={"max_norm": 30.0}, updates=(0,)),
        "grad_accumulate": _same_shape(
            lambda total, grad, scale: total + scale * grad, 2, options={"scale": 0.3}, updates=(0,)
        ),
        "grad_scale": _same_shape(lambda grad, scale: scale * grad, 1, options={"scale": 0.3}, updates=(0,)),
        "copy": _same_shape(lambda src, dst: src, 2, updates=(1,)),
    }
