"""Triton helpers that kernels of every kind share."""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fusewright.runtime import launch

# Inside a kernel every run-time value is a `tl.tensor`. These names say which kind.
Pointer: TypeAlias = tl.tensor  # one address or a block of them; an optional one may be None
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
Strides: TypeAlias = tl.tuple
Constants: TypeAlias = tl.tuple  # a NamedTuple whose fields are all constexprs

_INTERPRETED = tl.constexpr(launch.INTERPRETED)
_IEEE = tl.constexpr("ieee")


@triton.jit
def pdl_launch_dependents(USE_PDL: tl.constexpr) -> None:
    """Programmatic dependent launch (PDL): let the next kernel start, and run up to its `pdl_wait`."""
    if USE_PDL:
        gdc_launch_dependents()


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    """Wait until all earlier kernels on the stream have ended.

    Before this call a kernel must write nothing, and read nothing that an earlier kernel may still write.
    At least one program of every PDL kernel must call it, or later kernels would overtake earlier ones.
    """
    if USE_PDL:
        gdc_wait()


@triton.jit
def prefetch_l2(address: Scalar, SIZE: tl.constexpr) -> None:
    """Prefetch SIZE bytes into L2, with the evict-first policy. Needs compute capability 9.0.

    Both numbers are rounded down to 16. One thread issues the TMA request, and nothing waits for it.
    """
    tl.inline_asm_elementwise(
        """{
        .reg .pred first; .reg .b64 policy;
        mov.u32 $0, %tid.x;
        setp.eq.u32 first, $0, 0;
        createpolicy.fractional.L2::evict_first.b64 policy, 1.0;
        @first cp.async.bulk.prefetch.L2.global.L2::cache_hint [$1], $2, policy;
        }""",
        "=&r,l,r", [address & -16, SIZE & -16], tl.int32, False, 1,
    )  # fmt: skip


@triton.jit
def spin_wait(cycles: Scalar) -> None:
    """Busy-wait on NVIDIA's clock. `nanosleep` may take twice the time asked."""
    if not _INTERPRETED:
        tl.inline_asm_elementwise(
            """{
            .reg .u64 now, end; .reg .pred early;
            mov.u64 end, %clock64;
            add.u64 end, end, $1;
            again: mov.u64 now, %clock64;
            setp.lt.u64 early, now, end;
            @early bra again;
            mov.u32 $0, 0;
            }""",
            "=r,l", [cycles.to(tl.int64)], tl.int32, False, 1,
        )  # fmt: skip


@triton.jit
def dot(a: Block, b: Block, acc: Block, PRECISION: tl.constexpr = _IEEE) -> Block:
    """`acc + a @ b`, accumulated in float32; `acc` may be None. PRECISION is for float32 operands."""
    if _INTERPRETED:  # its bfloat16 product is wrong
        a, b = a.to(tl.float32), b.to(tl.float32)
    if a.dtype == tl.float32 and acc is not None and PRECISION == "ieee":
        # One long chain of additions would lose more bits than cuBLAS does. Triton turns a plain
        # `acc + dot(...)` back into that chain, hence the fma.
        return tl.fma(tl.dot(a, b, input_precision="ieee"), 1.0, acc)
    else:
        return tl.dot(a, b, acc, input_precision=PRECISION)


@triton.jit
def fma(a: Block, b: Block, c: Block) -> Block:
    """`a·b + c` in float32, for when it matters that it is rounded only once."""
    if _INTERPRETED:  # it would round the product
        return (a.to(tl.float64) * tl.cast(b, tl.float32) + c).to(tl.float32)
    else:
        return tl.fma(a, b, c)


@triton.jit
def no_remat(x: Block) -> Block:
    """Float32 `x`, computed once. Triton may else rematerialise it in each thread that feeds it to an MMA."""
    if not _INTERPRETED and tl.target_info.is_cuda():
        x = tl.inline_asm_elementwise("", "=f,0", [x], tl.float32, False, 1)
    return x


@triton.jit
def sigmoid(x: Block) -> Block:
    """Of float32 `x`. It flushes denormals to 0, which makes it faster than `tl.sigmoid`."""
    if not _INTERPRETED and tl.target_info.is_cuda():
        return tl.inline_asm_elementwise(
            "{.reg .f32 t; ex2.approx.ftz.f32 t, $1; add.f32 t, t, 1.0; rcp.approx.ftz.f32 $0, t;}",
            "=f,f", [x * -1.4426950408889634], tl.float32, True, 1,
        )  # fmt: skip
    else:
        return tl.sigmoid(x)


@triton.jit
def silu(x: Block) -> Block:
    return x * tl.sigmoid(x)


@triton.jit
def norm_scale(weight: Block, OFFSET: tl.constexpr) -> Block:
    """What an RMS norm multiplies by, in float32. Gemma's weights are stored less 1."""
    return weight.to(tl.float32) if OFFSET == 0 else weight.to(tl.float32) + OFFSET


@triton.jit
def block_indices(block: Scalar, SIZE: tl.constexpr) -> Block:
    """The indices that block number `block` covers, in int64 so that offsets cannot wrap."""
    return tl.cast(block, tl.int64) * SIZE + tl.arange(0, SIZE)
