"""Every private PyTorch interface that Fusewright uses, each with a public fallback.

A fallback is taken when a PyTorch release lacks the private name, and all of them are taken under
`FUSEWRIGHT_PUBLIC_API_ONLY=1`. Fallbacks are as accurate, but cost host time or a fusion. Triton's
private interfaces are in `runtime/launch/`.
"""

import contextlib
import os
import pkgutil
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

PUBLIC_API_ONLY = os.environ.get("FUSEWRIGHT_PUBLIC_API_ONLY", "0") not in ("", "0")


def _private(name: str, fallback: Any = None) -> Any:
    """The object called `module:attribute.path`, or else `fallback`."""
    if not PUBLIC_API_ONLY:
        with contextlib.suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(name)
    return fallback


def _has_private(example: object, *attributes: str) -> bool:
    return not PUBLIC_API_ONLY and all(hasattr(example, name) for name in attributes)


# Devices, streams and allocation

current_device: Callable[[], int] = _private("torch:_C._cuda_getDevice", torch.cuda.current_device)
current_raw_stream: Callable[[int], int] = _private(
    "torch:_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
# `(shape, strides, dtype)`, on the current device. It skips the dispatcher, as Inductor's code does.
empty_strided_cuda: Callable[..., Tensor] = _private(
    "torch:_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
# The public setter also imports Inductor, which takes seconds.
set_deterministic: Callable[..., None] = _private(
    "torch:_C._set_deterministic_algorithms", torch.use_deterministic_algorithms
)
# `(destinations, sources)`, in one launch. A small step would spend as long on a launch for each gradient.
foreach_copy: Callable[..., Any] = _private(
    "torch:_foreach_copy_", lambda *lists: [to.copy_(source) for to, source in zip(*lists, strict=True)]
)


# Autocast, tracing and function transforms

is_autocasting: Callable[[], bool] = _private(
    "torch:_C._is_any_autocast_enabled",
    lambda: torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"),
)
# The public decorator imports Dynamo when it is applied, and this one on the first call.
disable_dynamo: Callable[[Any], Any] = _private("torch:_disable_dynamo", torch.compiler.disable)

_TRACED_TENSORS = (
    _private("torch._subclasses.fake_tensor:FakeTensor", ()),
    _private("torch._subclasses.functional_tensor:FunctionalTensor", ()),
)
_TensorGuards = _private("torch:_C._dynamo.guards.TensorGuards")
_dispatch_modes = _private("torch:_C._len_torch_dispatch_stack", lambda: 1)


class _FunctorchProbe(torch.autograd.Function):
    """It has no `setup_context`, so `torch.func` transforms refuse to run it."""

    @staticmethod
    def forward(ctx: Any) -> None:
        pass


def _probe_functorch() -> bool:
    try:
        _FunctorchProbe.apply()
    except RuntimeError:
        return True
    return False


_PROBE = torch.empty(0, device="cpu")
_in_functorch = _private("torch:_C._are_functorch_transforms_active", _probe_functorch)
_HAS_DUAL_LEVEL = _has_private(forward_ad, "_current_level")


def in_forward_ad() -> bool:
    if _HAS_DUAL_LEVEL:
        return forward_ad._current_level >= 0
    return forward_ad.unpack_dual(_PROBE).primal is not _PROBE  # inside a dual level it is a view


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is active."""
    return _in_functorch() or in_forward_ad()


def is_traced_tensor(value: object) -> bool:
    """Whether it is a tracer's stand-in. One that goes unrecognised is treated as any tensor subclass."""
    return isinstance(value, _TRACED_TENSORS)


def may_be_in_dispatch_mode() -> bool:
    return _dispatch_modes() > 0


def tensor_guard(*examples: Tensor) -> Callable[..., bool] | None:
    """Dynamo's check that tensors match these in type, metadata and dispatch state, if it is available.

    It rejects a tensor that is passed twice.
    """
    if _TensorGuards is None:
        return None
    return _TensorGuards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def unwrap_compiled(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper, or `module` itself."""
    return getattr(module, "_orig_mod", module)


def tensor_version(x: Tensor) -> int:
    """How often `x` has been changed in place, as far as autograd knows, or 0."""
    return 0 if PUBLIC_API_ONLY or x.is_inference() else getattr(x, "_version", 0)


# Autograd

_top_saved_tensors_hooks = _private("torch:_C._autograd._top_saved_tensors_default_hooks", lambda _: True)
_will_execute = _private("torch:_C._will_engine_execute_node")
_HAS_TENSOR_HOOKS = _has_private(Tensor, "_backward_hooks")

# `(cls, shape, dtype=, device=)` to an instance of a tensor subclass that has no storage.
make_wrapper_subclass: Callable[..., Any] | None = _private("torch:Tensor._make_wrapper_subclass")
tree_map_only: Callable[..., Any] | None = _private("torch.utils._pytree:tree_map_only")


def bare_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without the Python wrappers that `torch.func` needs around both passes.

    They cost a small `ffn` with backward 6%. The caller must rule out `is_transformed()`.
    """
    if not _has_private(function, "_backward_cls"):
        return function.apply
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


def may_hook_saved_tensors() -> bool:
    """False only if no saved-tensor hooks are active. Activation checkpointing installs some."""
    return bool(_top_saved_tensors_hooks(True))


def will_run_backward(node: Any) -> bool:
    """True only if the running backward pass is known to reach this autograd node."""
    return _will_execute is not None and _will_execute(node)


def may_observe_grad(x: Tensor) -> bool:
    """False only if no hook and no `retain_grad` will see the gradient of `x`."""
    return not _HAS_TENSOR_HOOKS or bool(x._backward_hooks) or x.retains_grad


# PyTorch's own attention kernels, which return the logsumexp. Without them, ours or the reference run.


def _attention_kernels(name: str) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    forward, backward = _private(f"torch:{name}"), _private(f"torch:ops.aten.{name}_backward.default")
    return None if forward is None or backward is None else (forward, backward)


CPU_FLASH_ATTENTION = _attention_kernels("_scaled_dot_product_flash_attention_for_cpu")
CUDNN_ATTENTION = _attention_kernels("_scaled_dot_product_cudnn_attention")


# FBGEMM's GEMM of float32 activations and float16 weights, for x86. Without it, weights are held in float32.

_prepack_float16 = _private("torch:ops.quantized.linear_prepack_fp16.default")
_linear_float16 = _private("torch:ops.quantized.linear_dynamic_fp16.default")
# `prepack(weight, bias)` and `linear(x, packed)`
FLOAT16_GEMM = None if None in (_prepack_float16, _linear_float16) else (_prepack_float16, _linear_float16)


def has_float16_gemm() -> bool:
    return FLOAT16_GEMM is not None and torch.backends.quantized.engine in ("x86", "fbgemm")


# The environment, which is CPython's own


class _Everything:
    def __contains__(self, key: object) -> bool:
        return True


_HAS_RAW_ENVIRONMENT = _has_private(os.environ, "_data", "encodekey")


def raw_environment() -> Container[Any]:
    """Holds at least the `raw_key` of each variable that is set. A miss in `os.environ` takes 2 µs."""
    return getattr(os.environ, "_data", _Everything()) if _HAS_RAW_ENVIRONMENT else _Everything()


def raw_key(variable: str) -> Any:
    return os.environ.encodekey(variable) if _HAS_RAW_ENVIRONMENT else variable


# Modules

# The method by which `nn.DataParallel` copies a module. An override is harmless if it is never called.
REPLICATE_METHOD = "_replicate_for_data_parallel"

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_global_hooks: Any = nn.modules.module
_HAS_MODULE_DICTS = _has_private(nn.Module(), "_modules", "_parameters", *_HOOKS) and _has_private(
    _global_hooks, *[f"_global{name}" for name in _HOOKS]
)


def may_be_hooked(module: nn.Module) -> bool:
    """False only if calling the module runs no hook. No public interface lists them."""
    if not _HAS_MODULE_DICTS:
        return True
    own = module.__dict__
    return bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or _global_hooks._global_forward_hooks
        or _global_hooks._global_forward_pre_hooks
        or _global_hooks._global_backward_hooks
        or _global_hooks._global_backward_pre_hooks
    )


def submodules(module: nn.Module) -> Mapping[str, Any]:
    """Its direct children. A few lookups through `Module.__getattr__` take as long as a small kernel."""
    return module._modules if _HAS_MODULE_DICTS else dict(module.named_children())


def own_parameters(module: nn.Module) -> Mapping[str, Any]:
    """Its own parameters. One that is None may be left out."""
    return module._parameters if _HAS_MODULE_DICTS else dict(module.named_parameters(recurse=False))
