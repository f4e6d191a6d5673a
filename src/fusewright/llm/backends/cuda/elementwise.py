"""The two elementwise steps of decoding that no GEMM takes along. Both work in place."""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.models.spec import ModelSpec
from fusewright.ops.common.activations import glu, tanh_with_grad
from fusewright.runtime.language import Pointer, block_indices, pdl_launch_dependents, pdl_wait
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv

BLOCK = tl.constexpr(1024)


def gate(x: Tensor, up: Tensor, activation: str, use_pdl: bool) -> None:
    """`x = activation(x) * up`. The rows of `up` may be strided."""
    _launcher(glu_kernel, x, use_pdl, UP_STRIDE=up.stride(0), ACTIVATION=activation)(x, up)


def scale_and_cap(logits: Tensor, spec: ModelSpec, use_pdl: bool) -> None:
    if spec.logit_scale != 1 or spec.logit_softcap is not None:
        _launcher(cap_logits_kernel, logits, use_pdl, SCALE=spec.logit_scale, CAP=spec.logit_softcap)(logits)


def _launcher(kernel: object, x: Tensor, use_pdl: bool, **constants: object) -> Launch:
    grid = (cdiv(x.shape[1], BLOCK.value), len(x))
    return Launch(kernel, grid, x.device, N=x.shape[1], USE_PDL=use_pdl, launch_pdl=use_pdl, **constants)


@triton.jit
def glu_kernel(
    x: Pointer, up: Pointer, N: tl.constexpr, UP_STRIDE: tl.constexpr, ACTIVATION: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_launch_dependents(USE_PDL)
    n, row = block_indices(tl.program_id(0), BLOCK), tl.program_id(1).to(tl.int64)
    pdl_wait(USE_PDL)
    gates = tl.load(x + row * N + n, mask=n < N).to(tl.float32)
    tl.store(
        x + row * N + n, glu(gates, tl.load(up + row * UP_STRIDE + n, mask=n < N), ACTIVATION), mask=n < N
    )


@triton.jit
def cap_logits_kernel(
    logits: Pointer, N: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    pdl_launch_dependents(USE_PDL)
    n = block_indices(tl.program_id(0), BLOCK)
    logits += tl.program_id(1).to(tl.int64) * N + n
    pdl_wait(USE_PDL)
    x = tl.load(logits, mask=n < N) * SCALE
    tl.store(logits, x if CAP is None else tanh_with_grad(x / CAP)[0] * CAP, mask=n < N)
