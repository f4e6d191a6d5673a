"""An `Op`'s backward function, joined to autograd. Eager and compiled calls share this."""

from collections.abc import Callable, Sequence
from itertools import compress, zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fusewright.runtime.backend import on_backend

if TYPE_CHECKING:
    from fusewright.runtime.op import Op


def wanted(*args: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)


def only_needed(grads: Sequence[Tensor | None], needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """The gradients of an op's leading arguments, as autograd wants them: one for each, None if unneeded."""
    return tuple([grad if need else None for grad, need in zip_longest(grads, needs)])


def passed_on_by(x: Tensor) -> str | None:
    """The name of the op that passed `x` on, if its backward pass is now going to run."""
    node: Any = x.grad_fn
    if getattr(node, "passed_on", None) != x.output_nr or not torch._C._will_engine_execute_node(node):
        return None
    return node.route.op.name


def save(op: "Op", ctx: Any, args: tuple[Any, ...], result: Any) -> None:
    values = list(args)
    if op.unsaved:
        ctx.unsaved = {i: (args[i].shape, args[i].dtype) for i in op.unsaved if args[i] is not None}
        for i in op.unsaved:
            values[i] = None
    if op.saved_outputs:
        values += [result[i] for i in op.saved_outputs]
        ctx.mark_non_differentiable(*[result[i] for i in op.saved_outputs if i])
        ctx.set_materialize_grads(False)  # or each would get a tensor of zeros
    if op.from_result:
        values.append(result if isinstance(result, Tensor) else result[-1])
    ctx.options = {i: value for i, value in enumerate(values) if not isinstance(value, Tensor)}
    for i in ctx.options:
        values[i] = None
    ctx.save_for_backward(*values)


def backward(op: "Op", ctx: Any, needs: tuple[bool, ...], grads: tuple[Any, ...]) -> tuple[Any, ...]:
    assert op.backward is not None
    if grads[0] is None and all(grad is None for grad in grads):
        return (None,) * len(needs)
    values = list(ctx.saved_tensors)
    for i, option in ctx.options.items():
        values[i] = option
    if op.from_result or not torch.is_grad_enabled():
        return op.backward(needs, grads, *values)

    # The gradient is to be differentiated in turn, so it is taken through the reference. Views tell
    # apart one tensor given twice, and any value will do for an argument that the result is linear in.
    args = [value.view_as(value) if isinstance(value, Tensor) else value for value in values[: len(needs)]]
    for i, (shape, dtype) in ctx.unsaved.items() if op.unsaved else ():
        args[i] = grads[0].new_zeros(shape, dtype=dtype, requires_grad=True)
    result = op.reference(*args)
    outputs = (result,) if isinstance(result, Tensor) else result
    outputs = (*outputs, args[0])[: len(grads)]  # with the argument that was passed on, if one was
    used = [grad is not None and out.requires_grad for out, grad in zip(outputs, grads, strict=True)]
    outputs = list(compress(outputs, used))
    leaves = list(compress(args, needs))
    upstream = list(compress(grads, used))
    found = iter(torch.autograd.grad(outputs, leaves, upstream, create_graph=True, allow_unused=True))
    return tuple(next(found) if need else None for need in needs)


class Route(NamedTuple):
    op: "Op"
    run: Callable[..., Any]
    backend: str  # for the backward pass, whatever is chosen in autograd's thread by then


class Fused(torch.autograd.Function):
    """An eager call whose gradient is the op's own `backward`."""

    @staticmethod
    def forward(ctx: Any, route: Route, *args: Any) -> Any:
        op, run, _ = ctx.route = route
        result = run(*args)
        save(op, ctx, args, result)
        if op.passes_on:
            results = (result,) if isinstance(result, Tensor) else result
            ctx.passed_on = len(results)
            return *results, args[0]
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        op, _, backend = ctx.route
        return None, *on_backend(backend, backward, op, ctx, ctx.needs_input_grad[1:], grads)


# `Fused.apply` without its Python wrapper, which is there for `torch.func`: no kernel is planned under that.
apply_fused: Callable[..., Any] = super(torch.autograd.Function, Fused).apply
