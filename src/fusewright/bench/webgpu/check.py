"""Checks a method of the engine against its reference in float64."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fusewright.bench.check import CheckResult
from fusewright.bench.webgpu.cases import Method
from fusewright.runtime.backend import backend
from fusewright.runtime.spec import Random, Shape
from fusewright.testing import Comparison, Difference
from fusewright.webgpu import ComputeEngine


def check_method(
    engine: ComputeEngine, name: str, method: Method, shape: Shape, dtype: torch.dtype
) -> Iterator[CheckResult]:
    """`dtype` is that of the inputs. In-place updates always run in float32."""
    dtype = torch.float32 if method.updates else dtype
    args = method.inputs(Random(dtype, "cpu"), *shape)
    yield CheckResult(
        f"{name} {'×'.join(map(str, shape))}", dtype, compare(engine, name, method, *args, **method.options)
    )


def compare(engine: ComputeEngine, name: str, method: Method, /, *args: Any, **options: Any) -> Comparison:
    expected_fp32, expected_fp64 = (
        _reference(method, dtype, args, options) for dtype in (torch.float32, torch.float64)
    )
    device_args = [engine.tensor(arg) if isinstance(arg, Tensor) else arg for arg in args]
    device_options = {
        key: engine.tensor(value) if isinstance(value, Tensor) else value for key, value in options.items()
    }
    _poison(engine, expected_fp32)
    returned = getattr(engine, name)(*device_args, **device_options)
    outputs = _as_list([device_args[i] for i in method.updates] or returned)
    results = list(outputs)
    if method.gradients:
        grad_outputs = [engine.tensor(_grad_output(i, out.shape)) for i, out in enumerate(outputs)]
        _poison(engine, expected_fp32)
        backward = getattr(engine, f"{name}_backward")
        grad_out = grad_outputs[0] if len(grad_outputs) == 1 else grad_outputs
        grads = _as_list(backward(grad_out, *device_args, **device_options))
        results += [grad for grad in grads if grad is not None]
    labels = [
        f"output {i}" if i < len(outputs) else f"gradient {i - len(outputs)}"
        for i in range(len(expected_fp64))
    ]
    actual = [torch.from_numpy(result.numpy()) for result in results]
    differences = [
        Difference.between(label, ours, fp32, fp64)
        for label, ours, fp32, fp64 in zip(labels, actual, expected_fp32, expected_fp64, strict=True)
    ]
    return Comparison(tuple(differences))


def _reference(
    method: Method, dtype: torch.dtype, args: tuple[Any, ...], options: dict[str, Any]
) -> list[Tensor]:
    def cast(value: Any) -> Any:
        return value.detach().to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

    inputs = [cast(arg) for arg in args]
    floats = [arg for arg in inputs if isinstance(arg, Tensor) and arg.is_floating_point()]
    leaves = [arg.requires_grad_() for arg in floats[: method.gradients]]
    with backend("reference"), torch.enable_grad():
        outputs = _as_list(method.reference(*inputs, **{key: cast(value) for key, value in options.items()}))
    grad_outputs = [_grad_output(i, out.shape).to(dtype) for i, out in enumerate(outputs)]
    grads = torch.autograd.grad(outputs, leaves, grad_outputs, materialize_grads=True) if leaves else ()
    return [x.detach() if x.is_floating_point() else x.int() for x in (*outputs, *grads)]


def _grad_output(index: int, shape: Shape) -> Tensor:
    return Random(torch.float32, "cpu", seed=index + 1)(*shape)


def _as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, (tuple, list)) else [results]


def _poison(engine: ComputeEngine, results: list[Tensor]) -> None:
    """Fill the free buffers that results will reuse with NaN, so that an unwritten element cannot pass."""
    buffers = [engine.empty(tuple(result.shape)) for result in results * 3]
    for tensor in buffers:
        engine.add(torch.nan, tensor, out=tensor)
