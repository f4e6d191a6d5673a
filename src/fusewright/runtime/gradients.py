"""Connects an op's `backward` to autograd, for eager and compiled calls alike."""

import warnings
from collections.abc import Callable, Sequence
from itertools import compress, zip_longest
from operator import itemgetter
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusewright.runtime import compat
from fusewright.runtime.backend import call_with_backend
from fusewright.runtime.definition import OpDefinition
from fusewright.runtime.target import TileTooLargeError


def requires_grad(*args: Any) -> bool:
    """Whether autograd would record a call with these arguments."""
    if torch.is_grad_enabled():
        for arg in args:
            if isinstance(arg, Tensor) and arg.requires_grad:
                return True
    return False


def are_batched(grads: Sequence[Tensor | None]) -> bool:
    """Whether they come from `vmap`, as with `is_grads_batched`. They then have no storage for a kernel."""
    try:
        for grad in grads:
            if type(grad) is Tensor:
                grad.untyped_storage()
    except NotImplementedError:
        return True
    return False


def mask_grads(grads: Sequence[Tensor | None], needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """Pad the gradients of an op's leading arguments to one per argument, with None where none is needed."""
    return tuple([grad if need else None for grad, need in zip_longest(grads, needs)])


def through_reference(*args: Any) -> NoReturn:
    """The `backward` of an op that has no gradient kernels. `BackwardPlan` differentiates its reference."""
    raise NotImplementedError


def passthrough_op(x: Tensor) -> str | None:
    """The name of the `returns_input` op that returned `x`, if the running backward pass will reach it."""
    node: Any = x.grad_fn
    if getattr(node, "passthrough_index", None) != x.output_nr or not compat.will_run_backward(node):
        return None
    return node.plan.op.name


class BackwardPlan:
    """What an op saves for its backward pass, worked out once per signature. It holds no tensor.

    `backend` is for an eager backward pass, which runs in autograd's thread. With `may_fall_back`, it becomes
    `reference` if a tile turns out not to fit.
    """

    def __init__(
        self, op: OpDefinition, args: tuple[Any, ...], backend: str = "auto", may_fall_back: bool = False
    ) -> None:
        self.op, self.backend, self._may_fall_back = op, backend, may_fall_back
        self.needs = tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        self._unsaved = {i: (args[i].shape, args[i].dtype) for i in op.unsaved_args if args[i] is not None}
        self._options = tuple(None if isinstance(arg, Tensor) else arg for arg in args)
        self._aux_outputs = [i for i in op.saved_outputs if i]
        # Autograd spends microseconds on each output, so an eager call drops those that are only saved.
        self.num_returned = None if op.returns_input else min(self._aux_outputs, default=None)

        # Indices into (*args, *outputs), and then into (*options, *saved tensors).
        inputs = [i for i, arg in enumerate(args) if isinstance(arg, Tensor) and i not in op.unsaved_args]
        outputs = [len(args) + i for i in op.saved_outputs] + [-1] * op.backward_uses_result
        saved = {index: len(args) + i for i, index in enumerate(inputs + outputs)}
        self._to_save = _tuple_getter(list(saved))
        self._backward_args = _tuple_getter([saved.get(i, i) for i in (*range(len(args)), *outputs)])

    def save(self, ctx: Any, args: tuple[Any, ...], result: Any, returns_aux: bool = True) -> None:
        ctx.plan, outputs = self, (result,) if isinstance(result, Tensor) else result
        ctx.save_for_backward(*self._to_save((*args, *outputs)))
        if self._aux_outputs:
            if returns_aux:
                ctx.mark_non_differentiable(*[outputs[i] for i in self._aux_outputs])
            ctx.set_materialize_grads(False)  # or each would get a tensor of zeros

    def eager_backward(self, saved: tuple[Any, ...], grads: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.backend != "reference" and not are_batched(grads):
            try:
                return call_with_backend(self.backend, self.backward, saved, self.needs, grads)
            except TileTooLargeError as error:
                if not self._may_fall_back:
                    raise
                warnings.warn(
                    f"{self.op.name}'s backward falls back to PyTorch at this size: {error}", stacklevel=1
                )
                self.backend = "reference"
        return call_with_backend("reference", self.backward, saved, self.needs, grads, True)

    def backward(
        self,
        saved: tuple[Any, ...],
        needs: tuple[bool, ...],
        grads: tuple[Any, ...],
        in_pytorch: bool = False,
    ) -> tuple[Any, ...]:
        op = self.op
        assert op.backward is not None
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * len(needs)
        values = self._backward_args(self._options + saved)
        create_graph = torch.is_grad_enabled()
        if op.backward is not through_reference and (
            op.backward_uses_result or not (create_graph or in_pytorch)
        ):
            return op.backward(needs, grads, *values)
        with torch.enable_grad():
            return self._reference_backward(needs, grads, values[: len(needs)], create_graph)

    def _reference_backward(
        self, needs: tuple[bool, ...], grads: tuple[Any, ...], values: tuple[Any, ...], create_graph: bool
    ) -> tuple[Any, ...]:
        """Recompute the reference, and let autograd differentiate that."""
        # Views tell apart one tensor passed twice. An unsaved argument may have any value: the op is linear.
        args = [value.view_as(value) if isinstance(value, Tensor) else value for value in values]
        for i, (shape, dtype) in self._unsaved.items():
            args[i] = torch.zeros(shape, dtype=dtype, device=grads[0].device, requires_grad=True)
        result = self.op.reference(*args)
        outputs = (result,) if isinstance(result, Tensor) else result
        outputs = (*outputs, args[0])[: len(grads)]  # with the input, if the op returns it
        used = [grad is not None and out.requires_grad for out, grad in zip(outputs, grads, strict=True)]
        outputs, upstream = list(compress(outputs, used)), list(compress(grads, used))
        leaves = list(compress(args, needs))
        found = iter(
            torch.autograd.grad(outputs, leaves, upstream, create_graph=create_graph, allow_unused=True)
        )
        return tuple(next(found) if need else None for need in needs)


def _tuple_getter(indices: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """`itemgetter`, but it returns a tuple for any number of indices."""
    return itemgetter(*indices) if len(indices) > 1 else lambda items: (items[indices[0]],) if indices else ()


class Fused(torch.autograd.Function):
    """An eager call whose gradient is the op's own `backward`."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Callable[..., Any], BackwardPlan], *args: Any) -> Any:
        run, plan = call
        result = run(*args)
        plan.save(ctx, args, result, plan.num_returned is None)
        if plan.num_returned is not None:
            return result[: plan.num_returned]
        if plan.op.returns_input:
            outputs = (result,) if isinstance(result, Tensor) else result
            ctx.passthrough_index = len(outputs)
            return *outputs, args[0]
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        saved = ctx.saved_tensors  # which may recompute a checkpoint, on the user's backend
        return None, *ctx.plan.eager_backward(saved, grads)


apply_fused = compat.bare_apply(Fused)
