"""Patches to Triton's interpreter, applied only under `TRITON_INTERPRET=1`. Each is skipped if it fails."""

import contextlib
import dataclasses
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def patch_interpreter(version: tuple[int, ...], *, speed_up: bool) -> None:
    """Work around its bugs, and optionally cache what it recomputes. Later versions are left as they are."""
    if version > (3, 9):
        return
    patches = [_keep_comparisons_boolean]
    if version == (3, 6):
        patches += [_allow_loop_bounds]
    if speed_up:
        patches += [_prepare_each_module_once, _cache_numpy_dtypes, _cache_shapes, _skip_overflow_checks]
    for patch in patches:
        with contextlib.suppress(AttributeError):
            patch()


def _skip_overflow_checks() -> None:
    """It computes them, and ignores the result."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _allow_loop_bounds() -> None:
    """It turns a loop's run-time bound into an integer in a way that NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patched(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patched


def _keep_comparisons_boolean() -> None:
    """It gives a comparison the type of its operands, and 3.9 then refuses it as a mask."""
    binary_op = interpreter.InterpreterBuilder.binary_op

    def patched(*args: Any) -> Any:
        result = binary_op(*args)
        if result.data.dtype == np.bool_:
            result.dtype = tl.int1
        return result

    interpreter.InterpreterBuilder.binary_op = patched


def _cache_numpy_dtypes() -> None:
    """It builds a table of them for every operation."""
    find, known = interpreter._get_np_dtype, dict[str, Any]()

    def patched(dtype: Any) -> Any:
        if dtype.name not in known:
            known[dtype.name] = find(dtype)
        return known[dtype.name]

    interpreter._get_np_dtype = patched


def _cache_shapes() -> None:
    """It checks, wraps and names the shape of every result anew, which is a third of a kernel's time."""
    build_type, build_tensor = tl.block_type.__init__, tl.tensor.__init__
    broadcast = interpreter.TritonSemantic.broadcast_impl_value
    types, tensors = dict[Any, Any](), dict[str, Any]()

    def new_type(self: Any, element_ty: Any, shape: Any) -> None:
        if (key := (element_ty.name, *map(int, shape))) not in types:
            build_type(self, element_ty, shape)
            types[key] = dict(vars(self), sizes=key[1:])
        vars(self).update(types[key], element_ty=element_ty)

    def new_tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            build_tensor(self, handle, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def broadcast_unless_equal(self: Any, lhs: Any, rhs: Any) -> Any:
        same = getattr(lhs.type, "sizes", ()) == getattr(rhs.type, "sizes", ())
        return (lhs, rhs) if same else broadcast(self, lhs, rhs)

    tl.block_type.__init__, tl.tensor.__init__ = new_type, new_tensor
    interpreter.TritonSemantic.broadcast_impl_value = broadcast_unless_equal


def _prepare_each_module_once() -> None:
    """It swaps the whole language in again at each call of a helper, which is most of a kernel's time."""
    launch, call = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__
    prepared: set[str] = set()

    def patched_launch(*args: Any, **kwargs: Any) -> None:
        try:
            launch(*args, **kwargs)
        finally:
            prepared.clear()

    def patched_call(helper: Any, *args: Any, **kwargs: Any) -> Any:
        if helper.fn.__module__ in prepared:
            return helper.rewrite()(*args, **kwargs)
        prepared.add(helper.fn.__module__)
        return call(helper, *args, **kwargs)

    interpreter.GridExecutor.__call__ = patched_launch
    interpreter.InterpretedFunction.__call__ = patched_call
