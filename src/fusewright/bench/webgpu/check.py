"""A method of the engine against its reference in float64."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fusewright.bench.check import Verdict
from fusewright.bench.webgpu.cases import Method
from fusewright.runtime.backend import backend
from fusewright.runtime.spec import Random, Shape
from fusewright.testing import Comparison, Difference
from fusewright.webgpu import ComputeEngine


def check_method(
    engine: ComputeEngine, name: str, method: Method, shape: Shape, dtype: torch.dtype
) -> Iterator[Verdict]:
    """`dtype` is that of the inputs. What is updated in place is always float32."""
    dtype = torch.float32 if method.updates else dtype
    args = method.inputs(Random(dtype, "cpu"), *shape)
    yield Verdict(
        f"{name} {'×'.join(map(str, shape))}", dtype, compare(engine, name, method, *args, **method.options)
    )


def compare(engine: ComputeEngine, name: str, method: Method, /, *args: Any, **options: Any) -> Comparison:
    plain, exact = (_reference(method, dtype, args, options) for dtype in (torch.float32, torch.float64))
    given = [engine.tensor(arg) if isinstance(arg, Tensor) else arg for arg in args]
    keywords = {
        key: engine.tensor(value) if isinstance(value, Tensor) else value for key, value in options.items()
    }
    _poison(engine, plain)
    returned = getattr(engine, name)(*given, **keywords)
    outputs = _each([given[i] for i in method.updates] or returned)
    results = list(outputs)
    if method.gradients:
        upstream = [engine.tensor(_upstream(i, out.shape)) for i, out in enumerate(outputs)]
        _poison(engine, plain)
        backward = getattr(engine, f"{name}_backward")
        grads = _each(backward(upstream[0] if len(upstream) == 1 else upstream, *given, **keywords))
        results += [grad for grad in grads if grad is not None]
    labels = [
        f"output {i}" if i < len(outputs) else f"gradient {i - len(outputs)}" for i in range(len(exact))
    ]
    found = [torch.from_numpy(result.numpy()) for result in results]
    return Comparison(
        tuple(Difference.between(*four) for four in zip(labels, found, plain, exact, strict=True))
    )


def _reference(
    method: Method, dtype: torch.dtype, args: tuple[Any, ...], options: dict[str, Any]
) -> list[Tensor]:
    def cast(value: Any) -> Any:
        return value.detach().to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

    own = [cast(arg) for arg in args]
    floats = [arg for arg in own if isinstance(arg, Tensor) and arg.is_floating_point()]
    leaves = [arg.requires_grad_() for arg in floats[: method.gradients]]
    with backend("reference"), torch.enable_grad():
        outputs = _each(method.reference(*own, **{key: cast(value) for key, value in options.items()}))
    upstream = [_upstream(i, out.shape).to(dtype) for i, out in enumerate(outputs)]
    grads = torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True) if leaves else ()
    return [x.detach() if x.is_floating_point() else x.int() for x in (*outputs, *grads)]


def _upstream(index: int, shape: Shape) -> Tensor:
    return Random(torch.float32, "cpu", seed=index + 1)(*shape)


def _each(results: Any) -> list[Any]:
    return list(results) if isinstance(results, (tuple, list)) else [results]


def _poison(engine: ComputeEngine, results: list[Tensor]) -> None:
    """Leave NaN in the buffers that results will get, so that an unwritten element cannot pass."""
    fresh = [engine.empty(tuple(result.shape)) for result in results * 3]
    for tensor in fresh:
        engine.add(torch.nan, tensor, out=tensor)
