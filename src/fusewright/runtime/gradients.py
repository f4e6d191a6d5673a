"""An `Op`'s backward function, joined to autograd. Eager and compiled calls share this."""

from collections.abc import Callable, Sequence
from itertools import compress, zip_longest
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusewright.runtime.backend import call_with_backend

if TYPE_CHECKING:
    from fusewright.runtime.op import Op

# The hooks that see what is saved, or None. Checkpointing has some, and its second run must save the same
# tensors, in a thread that a `with backend("triton")` around the first run does not reach.
top_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def requires_grad(*args: Any) -> bool:
    if torch.is_grad_enabled():
        for arg in args:
            if isinstance(arg, Tensor) and arg.requires_grad:
                return True
    return False


def mask_grads(grads: Sequence[Tensor | None], needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """The gradients of an op's leading arguments, as autograd wants them: one for each, None if unneeded."""
    return tuple([grad if need else None for grad, need in zip_longest(grads, needs)])


def passthrough_op(x: Tensor) -> str | None:
    """The name of the op that passed `x` on, if its backward pass is now going to run."""
    node: Any = x.grad_fn
    if getattr(node, "passed_on", None) != x.output_nr or not torch._C._will_engine_execute_node(node):
        return None
    return node.route.op.name


class BackwardPlan:
    """What goes from an op's forward pass to its backward pass, worked out once for arguments like these.

    It holds no tensor. `backend` is for an eager backward pass, which runs in another thread.
    """

    def __init__(self, op: "Op", args: tuple[Any, ...], backend: str = "auto") -> None:
        self.op, self.backend = op, backend
        self.needs = tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        self._unsaved = {i: (args[i].shape, args[i].dtype) for i in op.unsaved_args if args[i] is not None}
        self._options = tuple(None if isinstance(arg, Tensor) else arg for arg in args)
        self._constants = [i for i in op.saved_outputs if i]
        # Autograd's work on a result takes microseconds, so an eager call drops those that are only saved.
        self.shown = None if op.returns_input else min(self._constants, default=None)

        # Places in (*args, *results), and then in (*options, *saved tensors).
        kept = [i for i, arg in enumerate(args) if isinstance(arg, Tensor) and i not in op.unsaved_args]
        results = [len(args) + i for i in op.saved_outputs] + [-1] * op.backward_uses_result
        saved = {place: len(args) + i for i, place in enumerate(kept + results)}
        self._tensors = _picker(list(saved))
        self._values = _picker([saved.get(place, place) for place in (*range(len(args)), *results)])

    def save(self, ctx: Any, args: tuple[Any, ...], result: Any, all_shown: bool = True) -> None:
        ctx.route, results = self, (result,) if isinstance(result, Tensor) else result
        ctx.to_save = self._tensors((*args, *results))  # all that `save_for_backward` does
        if self._constants:
            if all_shown:
                ctx.mark_non_differentiable(*[results[i] for i in self._constants])
            ctx.materialize_grads = False  # or each would get a tensor of zeros

    def backward(
        self, saved: tuple[Any, ...], needs: tuple[bool, ...], grads: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        op = self.op
        assert op.backward is not None
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * len(needs)
        values = self._values(self._options + saved)
        if op.backward_uses_result or not torch.is_grad_enabled():
            return op.backward(needs, grads, *values)
        return self._through_reference(needs, grads, values[: len(needs)])

    def _through_reference(
        self, needs: tuple[bool, ...], grads: tuple[Any, ...], values: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        """For a gradient that is to be differentiated in turn."""
        # Views tell apart one tensor given twice, and any value will do where the result is linear.
        args = [value.view_as(value) if isinstance(value, Tensor) else value for value in values]
        for i, (shape, dtype) in self._unsaved.items():
            args[i] = grads[0].new_zeros(shape, dtype=dtype, requires_grad=True)
        result = self.op.reference(*args)
        outputs = (result,) if isinstance(result, Tensor) else result
        outputs = (*outputs, args[0])[: len(grads)]  # with the argument that was passed on, if one was
        used = [grad is not None and out.requires_grad for out, grad in zip(outputs, grads, strict=True)]
        outputs, upstream = list(compress(outputs, used)), list(compress(grads, used))
        leaves = list(compress(args, needs))
        found = iter(torch.autograd.grad(outputs, leaves, upstream, create_graph=True, allow_unused=True))
        return tuple(next(found) if need else None for need in needs)


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """`itemgetter`, but giving a tuple for any number of places."""
    return itemgetter(*places) if len(places) > 1 else lambda items: (items[places[0]],) if places else ()


class Fused(torch.autograd.Function):
    """An eager call whose gradient is the op's own `backward`."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Callable[..., Any], BackwardPlan], *args: Any) -> Any:
        run, route = call
        result = run(*args)
        route.save(ctx, args, result, route.shown is None)
        if route.shown is not None:
            return result[: route.shown]
        if route.op.returns_input:
            results = (result,) if isinstance(result, Tensor) else result
            ctx.passed_on = len(results)
            return *results, args[0]
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        route, saved = ctx.route, ctx.saved_tensors  # which may run a checkpoint again, on the user's backend
        return None, *call_with_backend(route.backend, route.backward, saved, route.needs, grads)


def unwrapped_apply(function: Any) -> Callable[..., Any]:
    """The `apply` of an autograd function, with PyTorch's Python wrappers taken off both passes.

    Those serve `torch.func`, and no kernel is planned under that.
    """
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


apply_fused = unwrapped_apply(Fused)
