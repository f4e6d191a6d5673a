"""From a public function to a kernel: checks, the choice of path, and `torch.compile`.

A small kernel runs for less time than Python needs to check its arguments. So an `Op` checks and plans
once per signature (shapes, strides, dtypes, devices, options, backend) and keeps the resulting function.
A call like the one before it does not even build the signature.
"""

import importlib
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

from fusewright.runtime import gradients
from fusewright.runtime.autocast import is_autocasting
from fusewright.runtime.backend import requested_backend, uses_kernels
from fusewright.runtime.repeats import entrances

Function = Callable[..., Any]

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_MAX_PLANS = 4096


@dataclass(frozen=True, slots=True)
class _Plan:
    run: Function
    call: Function  # `run`, and joined to autograd if it needs the op's own backward
    repeat: Function | None = None  # `call`, for arguments that may not be of this signature


@dataclass(eq=False)
class Op:
    """One op, called with its arguments by position.

    Attributes:
        schema: name and signature, in `torch.library`'s notation.
        reference: the definition, in plain PyTorch.
        settle: takes the arguments and returns them with any options filled in that follow from the
            signature. That is then done once for a plan. Settled arguments must come back as they are.
        check: raises for bad arguments. It may look at anything but tensor values.
        plan: where, under `ops`, the function is that takes the arguments and returns the fused op for
            their signature. By default it is `<name>.kernels:plan`.
        backward: `(needs, grads, *args, *saved outputs)` to one gradient per argument, or None if
            there is no gradient. Second derivatives are taken through the reference.
        unsaved_args: arguments that `backward` gets as None. Unless `backward_uses_result`, the op is linear in them.
        saved_outputs: results that `backward` gets. But for the first result they exist only for that,
            come last, and may be left out of what a call returns.
        meta_impl: makes empty results for traced code. By default they are the reference's, made contiguous.
        passes_on: whether a fused call that records gradients also returns its first argument, last.
            `backward` then gets that tensor's gradient from later ops, to add in its own pass.
        from_result: whether `backward` also gets the last result, last, and can itself be differentiated.
        is_supported: whether the kernel can take these arguments.
        is_profitable: whether `auto` should let it.
        in_parts: the op as other ops, for when the kernel does not fit or win. Without it the reference runs.
        when_light: takes arguments that need gradients. If they give the GPU too little work to hide a
            backward pass in Python, it returns the form of the op that costs the host least, and else None.
            `auto` runs that, except under `torch.compile`, checkpointing, or the capture of a CUDA graph.
        cpu_impl: takes the arguments and returns what `auto` should run on a CPU in place of the reference,
            or None. Its gradient is `backward`.
    """

    schema: str
    _: KW_ONLY
    reference: Function
    normalize_args: Function = lambda *args: args
    check: Function = lambda *args: None
    plan: str | None = None
    backward: Function | None = None
    unsaved_args: tuple[int, ...] = ()
    saved_outputs: tuple[int, ...] = ()
    meta_impl: Function | None = None
    returns_input: bool = False
    backward_uses_result: bool = False
    is_supported: Function = lambda *args: True
    is_profitable: Function = lambda *args: True
    decomposition: Function | None = None
    host_bound_fallback: Function = lambda *args: None
    cpu_impl: Function = lambda *args: None

    def __post_init__(self) -> None:
        self.name, _, signature = self.schema.partition("(")
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self.latest: Function = self._call_anew
        self.registered = self._register(f"({signature}")

    def __call__(self, *args: Any) -> Any:
        if is_dynamo_compiling():  # other tracers are known by their tensors
            return self.traced(*args)
        return self.latest(*args)

    def untransformed(self, *args: Any) -> Any:
        """For a function that deals with `torch.func` and forward mode itself, and passes plain tensors."""
        return self._plan_for(args).run(*args)

    def traced(self, *args: Any) -> Any:
        args = self.normalize_args(*args)
        self.check(*args)
        if self.decomposition is not None and not (self.is_supported(*args) and self.is_profitable(*args)):
            return self.decomposition(*args)
        return self.registered(*args)

    def _call_anew(self, *args: Any) -> Any:
        return self._lookup(args).call(*args)

    def _lookup(self, args: tuple[Any, ...]) -> _Plan:
        if is_transformed():
            return self._unfused(args, "under torch.func or forward-mode differentiation")
        return self._plan_for(args)

    def _plan_for(self, args: tuple[Any, ...]) -> _Plan:
        try:
            signature = (
                requested_backend(),
                torch.is_grad_enabled(),
                torch.is_inference_mode_enabled(),
                is_autocasting(),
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
        self.latest = plan.repeat or self._call_anew
        return plan

    def _plan(self, args: tuple[Any, ...]) -> _Plan:
        if any(isinstance(arg, (FakeTensor, FunctionalTensor)) for arg in args):
            return _Plan(self.traced, self.traced)
        if any(isinstance(arg, Tensor) and type(arg) not in _PLAIN_TENSORS for arg in args):
            return self._unfused(args, "on a tensor subclass")
        self.check(*(settled := self.normalize_args(*args)))
        run, call, light = self._choose(settled, requested_backend() == "auto")
        return _Plan(run, *entrances(args, settled, call, light, self._call_anew))

    def _choose(self, args: tuple[Any, ...], auto: bool) -> tuple[Function, Function, Function | None]:
        """What to run, the same joined to autograd, and any stand-in from `host_bound_fallback`."""
        if not uses_kernels(self.name, args[0].device, args[0].dtype):
            if run := auto and args[0].is_cpu and self.cpu_impl(*args):
                return run, self._joined(run, args, "auto"), None
            return self.reference, self.reference, None
        if not self.is_supported(*args) or (auto and not self.is_profitable(*args)):
            run = call = self.decomposition or self.reference
        else:
            module, _, function = (self.plan or f"{self.name}.kernels:plan").partition(":")
            run = getattr(importlib.import_module(f"fusewright.ops.{module}"), function)(*args)
            call = self._joined(run, args, "triton")
        may_be_light = auto and call is not self.reference and gradients.requires_grad(*args)
        return run, call, self.host_bound_fallback(*args) if may_be_light else None

    def _joined(self, run: Function, args: tuple[Any, ...], backend: str) -> Function:
        if self.backward is None or not gradients.requires_grad(*args):
            return run
        return partial(gradients.apply_fused, (run, gradients.BackwardPlan(self, args, backend)))

    def _unfused(self, args: tuple[Any, ...], where: str) -> _Plan:
        self.check(*self.normalize_args(*args))
        if requested_backend() == "triton":
            raise TypeError(f"{self.name}: the triton backend cannot run {where}")
        return _Plan(self.reference, lambda *args: self.reference(*self.normalize_args(*args)))

    def _register(self, signature: str) -> Function:
        """Define `torch.ops.fusewright.<name>`. It costs 30 µs a call, so only traced code uses it."""
        qualified = f"fusewright::{self.name}"

        def real(*args: Any) -> Any:
            result = self._lookup(args).run(*args)
            if self.meta_impl is None:
                return _contiguous(result)
            likes = self.meta_impl(*args)
            return (
                _laid_out(result, likes)
                if isinstance(likes, Tensor)
                else tuple(map(_laid_out, result, likes))
            )

        def fake(*args: Any) -> Any:
            self.check(*args)
            return self.meta_impl(*args) if self.meta_impl else _contiguous(self.reference(*args))

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            gradients.BackwardPlan(self, inputs).save(ctx, inputs, output)

        torch.library.define(qualified, signature)
        torch.library.impl(qualified, "default", real)
        torch.library.register_fake(qualified, fake)
        if self.backward is not None:
            torch.library.register_autograd(
                qualified,
                lambda ctx, *grads: ctx.route.backward(ctx.saved_tensors, ctx.needs_input_grad, grads),
                setup_context=setup_context,
            )
        return getattr(torch.ops.fusewright, self.name).default


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def can_read_values(x: Tensor) -> bool:
    """Whether code may branch on the values of `x`: that costs no wait, and nothing is being traced."""
    traced = is_compiling() or torch.jit.is_tracing() or is_transformed()
    return not traced and type(x) in _PLAIN_TENSORS and x.is_cpu and not torch._C._len_torch_dispatch_stack()


def _contiguous(result: Any) -> Any:
    return result.contiguous() if isinstance(result, Tensor) else tuple(t.contiguous() for t in result)


def _laid_out(result: Tensor, like: Tensor) -> Tensor:
    return result if result.stride() == like.stride() else like.copy_(result)
