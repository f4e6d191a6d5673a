"""From a public function to a kernel: checks, choice of path, autograd and `torch.compile`.

A small kernel runs for less time than Python needs to check its arguments. So an `Op` checks and plans
once per signature (shapes, strides, dtypes, devices, options, backend) and keeps the resulting function.
A call like the one before it does not even build the signature.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from fusewright.runtime.backend import requested_backend, uses_kernels
from fusewright.runtime.shortcuts import recogniser

Function = Callable[..., Any]

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_MAX_PLANS = 4096


@dataclass(frozen=True, slots=True)
class _Plan:
    run: Function
    backend: str | None = None
    fits: Callable[[tuple[Any, ...]], bool] = lambda args: False
    has_gradient: bool = False  # by the op's own backward; the reference needs none


class Op:
    """One op. The `kernels` module of its package has `plan(*args)`, which returns the fused function.

    Args:
        schema: name and signature, in `torch.library`'s notation.
        check: raises for bad arguments. It may look at anything but tensor values.
        reference: the definition, in plain PyTorch.
        backward: `(needs, grads, *args)` to one gradient per argument, or None for no gradient.
        wins: whether `auto` should take the kernel for these arguments. By default it always does.
    """

    def __init__(
        self,
        schema: str,
        *,
        check: Function,
        reference: Function,
        backward: Function | None = None,
        wins: Function = lambda *args: True,
    ) -> None:
        self.name, _, signature = schema.partition("(")
        self.check, self.reference, self.backward, self.wins = check, reference, backward, wins
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self._latest = _Plan(reference)
        self.registered = self._register(f"({signature}")

    def __call__(self, *args: Any) -> Any:
        if is_compiling():
            return self.registered(*args)
        plan = self._latest
        if not (plan.backend == requested_backend() and plan.fits(args)) or forward_ad._current_level >= 0:
            plan = self._lookup(args)
        if plan.has_gradient and torch.is_grad_enabled():
            return _WithGradient.apply(self, plan.run, *args)
        return plan.run(*args)

    def _lookup(self, args: tuple[Any, ...]) -> _Plan:
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return self._unfused(args, "under torch.func or forward-mode differentiation")
        try:
            signature = (
                requested_backend(),
                torch.is_inference_mode_enabled(),
                torch._C._is_any_autocast_enabled(),
                *[
                    (arg.shape, arg.stride(), arg.dtype, arg.device, arg.requires_grad, type(arg))
                    if isinstance(arg, Tensor)
                    else (arg, type(arg))
                    for arg in args
                ],
            )
            plan = self._plans.get(signature)
        except (TypeError, RuntimeError):  # something unhashable or without strides: let the checks name it
            return self._plan(args)
        if plan is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[signature] = self._plan(args)
        self._latest = plan
        return plan

    def _plan(self, args: tuple[Any, ...]) -> _Plan:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if any(type(tensor) not in _PLAIN_TENSORS for tensor in tensors):
            return self._unfused(args, "on a tensor subclass")
        self.check(*args)
        chosen = requested_backend()
        if not uses_kernels(self.name, args[0].device, args[0].dtype) or (
            chosen == "auto" and not self.wins(*args)
        ):
            return _Plan(self.reference, chosen, recogniser(args))
        run = importlib.import_module(f"fusewright.ops.{self.name}.kernels").plan(*args)
        has_gradient = self.backward is not None and any(tensor.requires_grad for tensor in tensors)
        return _Plan(run, chosen, recogniser(args), has_gradient)

    def _unfused(self, args: tuple[Any, ...], where: str) -> _Plan:
        self.check(*args)
        if requested_backend() == "triton":
            raise TypeError(f"{self.name}: the triton backend cannot run {where}")
        return _Plan(self.reference)

    def _register(self, signature: str) -> Function:
        """Define `torch.ops.fusewright.<name>`. It costs 30 µs a call, so only traced code uses it."""
        qualified = f"fusewright::{self.name}"

        def real(*args: Any) -> Any:
            return _contiguous(self._lookup(args).run(*args))

        def fake(*args: Any) -> Any:
            self.check(*args)
            return _contiguous(self.reference(*args))

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            _save(ctx, inputs)

        torch.library.define(qualified, signature)
        torch.library.impl(qualified, "default", real)
        torch.library.register_fake(qualified, fake)
        if (backward := self.backward) is not None:
            torch.library.register_autograd(
                qualified,
                lambda ctx, *grads: backward(ctx.needs_input_grad, grads, *_saved(ctx)),
                setup_context=setup_context,
            )
        return getattr(torch.ops.fusewright, self.name).default


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, run: Function, *args: Any) -> Any:
        ctx.op = op
        _save(ctx, args)
        return run(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, *ctx.op.backward(ctx.needs_input_grad[2:], grads, *_saved(ctx))


def _save(ctx: Any, args: tuple[Any, ...]) -> None:
    ctx.save_for_backward(*[arg if isinstance(arg, Tensor) else None for arg in args])
    ctx.options = [None if isinstance(arg, Tensor) else arg for arg in args]


def _saved(ctx: Any) -> list[Any]:
    return [option if t is None else t for t, option in zip(ctx.saved_tensors, ctx.options, strict=True)]


def _contiguous(result: Any) -> Any:
    return result.contiguous() if isinstance(result, Tensor) else tuple(t.contiguous() for t in result)


def autocast_like_linear(*args: Any) -> tuple[Any, ...]:
    """Cast the tensors as autocast would for `F.linear`."""
    if not torch._C._is_any_autocast_enabled():
        return args
    return tuple(_lowered(arg) for arg in args)


def _lowered(arg: Any) -> Any:
    if not isinstance(arg, Tensor) or not arg.is_floating_point() or arg.dtype == torch.float64:
        return arg
    kind = arg.device.type
    return arg.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else arg
