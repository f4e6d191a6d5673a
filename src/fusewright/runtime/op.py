"""Dispatch: from an op's arguments to a kernel or the reference, eagerly and under `torch.compile`.

A small kernel runs for less time than Python needs to check its arguments. So an `Op` checks and plans once
per signature (shapes, strides, dtypes, devices, options, backend) and caches the resulting function. A call
with the same signature as the last one takes `fast_path`, and does not even build the cache key.
"""

import ast
import importlib
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from fusewright.runtime import compat, gradients
from fusewright.runtime.backend import requested_backend, uses_kernels
from fusewright.runtime.definition import Function, OpDefinition
from fusewright.runtime.fast_path import specialize
from fusewright.runtime.target import TileTooLargeError

__all__ = ["Function", "Op", "can_read_values"]

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_MAX_PLANS = 4096


@dataclass(frozen=True, slots=True)
class _Plan:
    run: Function  # the forward pass alone
    call: Function  # `run`, recorded by autograd if the op's own backward is needed
    guarded: Function | None = None  # `call`, for arguments that may have another signature


@dataclass(eq=False)
class Op(OpDefinition):
    """One op, called with its arguments by position."""

    def __post_init__(self) -> None:
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self._too_large: set[tuple[Any, ...]] = set()  # the `_sizes` at which a tile did not fit
        self._fast_path: Function = self._slow_path
        self.registered = self._register()

    def __call__(self, *args: Any) -> Any:
        if is_dynamo_compiling():  # other tracers are recognised by their tensors
            return self._traced(*args)
        return self._fast_path(*args)

    def untransformed(self, *args: Any) -> Any:
        """For a caller that handles `torch.func` and forward-mode AD itself, and passes plain tensors."""
        return self._cached_plan(args).run(*args)

    def _traced(self, *args: Any) -> Any:
        args = self.normalize_args(*args)
        self.check(*args)
        if self.decomposition is not None and not (self.is_supported(*args) and self.is_profitable(*args)):
            return self.decomposition(*args)
        return self.registered(*args)

    def _slow_path(self, *args: Any, records_gradients: bool = True) -> Any:
        plan = self._lookup(args)
        try:
            return (plan.call if records_gradients else plan.run)(*args)
        except TileTooLargeError as error:
            if requested_backend() != "auto" or _sizes(args) in self._too_large:
                raise
            warnings.warn(f"{self.name} falls back to PyTorch at this size: {error}", stacklevel=1)
        self._too_large.add(_sizes(args))
        self._plans.clear()
        return self._slow_path(*args, records_gradients=records_gradients)

    def _lookup(self, args: tuple[Any, ...]) -> _Plan:
        if compat.is_transformed():
            return self._reference_plan(args, "under torch.func or forward-mode differentiation")
        return self._cached_plan(args)

    def _cached_plan(self, args: tuple[Any, ...]) -> _Plan:
        try:
            signature = (
                requested_backend(),
                torch.is_grad_enabled(),
                torch.is_inference_mode_enabled(),
                compat.is_autocasting(),
                *[
                    (arg.shape, arg.stride(), arg.dtype, arg.device, arg.requires_grad, type(arg))
                    if isinstance(arg, Tensor)
                    else (arg, type(arg))
                    for arg in args
                ],
            )
            plan = self._plans.get(signature)
        except (TypeError, RuntimeError):  # something unhashable or without strides: let the checks name it
            return self._new_plan(args)
        if plan is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[signature] = self._new_plan(args)
        self._fast_path = plan.guarded or self._slow_path
        return plan

    def _new_plan(self, args: tuple[Any, ...]) -> _Plan:
        if any(map(compat.is_traced_tensor, args)):
            return _Plan(self._traced, self._traced)
        if any(isinstance(arg, Tensor) and type(arg) not in _PLAIN_TENSORS for arg in args):
            return self._reference_plan(args, "on a tensor subclass")
        self.check(*(normalized := self.normalize_args(*args)))
        run, call = self._select(normalized, requested_backend() == "auto")
        return _Plan(run, *specialize(args, normalized, call, self._slow_path))

    def _select(self, args: tuple[Any, ...], auto: bool) -> tuple[Function, Function]:
        """The implementation for these arguments: bare, and as autograd should see it."""
        if not uses_kernels(self.name, args[0].device, args[0].dtype):
            if run := auto and args[0].is_cpu and self.cpu_impl(*args):
                return run, self._with_backward(run, args, "auto", False)
            return self.reference, self.reference
        if not self.is_supported(*args) or (
            auto and (_sizes(args) in self._too_large or not self.is_profitable(*args))
        ):
            run = self.decomposition or self.reference
            if not auto and run is self.reference:
                warnings.warn(f"{self.name} runs in PyTorch: its kernel takes {self.limits}", stacklevel=1)
            return run, run
        module, _, function = (self.plan or f"{self.name}.kernels:plan").partition(":")
        run = getattr(importlib.import_module(f"fusewright.ops.{module}"), function)(*args)
        return run, self._with_backward(run, args, "triton", auto)

    def _with_backward(
        self, run: Function, args: tuple[Any, ...], backend: str, may_fall_back: bool
    ) -> Function:
        if self.backward is None or not gradients.requires_grad(*args):
            return run
        return partial(
            gradients.apply_fused, (run, gradients.BackwardPlan(self, args, backend, may_fall_back))
        )

    def _reference_plan(self, args: tuple[Any, ...], where: str) -> _Plan:
        self.check(*self.normalize_args(*args))
        if requested_backend() == "triton":
            raise TypeError(f"{self.name}: the triton backend cannot run {where}")
        return _Plan(self.reference, lambda *args: self.reference(*self.normalize_args(*args)))

    def _register(self) -> Function:
        """Define `torch.ops.fusewright.<name>`. It costs 30 µs a call, so only traced code uses it."""
        qualified = f"fusewright::{self.name}"
        # The dispatcher drops trailing arguments that equal their defaults.
        parameters = self.schema.partition(") ->")[0].split(",")
        defaults = tuple(ast.literal_eval(p.partition("=")[2]) if "=" in p else None for p in parameters)

        def real(*args: Any) -> Any:
            args += defaults[len(args) :]
            result = self._slow_path(*args, records_gradients=False)
            if self.meta_impl is None:
                return _contiguous(result)
            metas = self.meta_impl(*args)
            if isinstance(metas, Tensor):
                return _with_strides_of(result, metas)
            return tuple(map(_with_strides_of, result, metas))

        def fake(*args: Any) -> Any:
            args += defaults[len(args) :]
            self.check(*args)
            return self.meta_impl(*args) if self.meta_impl else _contiguous(self.reference(*args))

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            gradients.BackwardPlan(self, inputs).save(ctx, inputs, output)

        torch.library.define(qualified, self.schema.removeprefix(self.name))
        torch.library.impl(qualified, "default", real)
        torch.library.register_fake(qualified, fake)
        if self.backward is not None:
            torch.library.register_autograd(
                qualified,
                lambda ctx, *grads: ctx.plan.backward(ctx.saved_tensors, ctx.needs_input_grad, grads),
                setup_context=setup_context,
            )
        return getattr(torch.ops.fusewright, self.name).default


def can_read_values(x: Tensor) -> bool:
    """Whether code may branch on the values of `x`: that needs no sync, and nothing is being traced."""
    traced = is_compiling() or torch.jit.is_tracing() or compat.is_transformed()
    return not traced and type(x) in _PLAIN_TENSORS and x.is_cpu and not compat.may_be_in_dispatch_mode()


def _sizes(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple((arg.shape, arg.dtype, arg.device) for arg in args if isinstance(arg, Tensor))


def _contiguous(result: Any) -> Any:
    return result.contiguous() if isinstance(result, Tensor) else tuple(t.contiguous() for t in result)


def _with_strides_of(result: Tensor, like: Tensor) -> Tensor:
    return result if result.stride() == like.stride() else like.copy_(result)
