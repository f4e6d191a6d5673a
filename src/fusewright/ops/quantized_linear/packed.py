"""Instructions on the bytes and 16-bit halves of a word: PTX on NVIDIA GPUs, and emulated elsewhere."""

import triton
import triton.language as tl

from fusewright.runtime import launch
from fusewright.runtime.language import Block

_INTERPRETED = tl.constexpr(launch.INTERPRETED)


@triton.jit
def permute_bytes(a: Block, b: Block, selector: Block) -> Block:
    """Byte i is that byte of `a` (0 to 3) or `b` (4 to 7) which nibble i of `selector` names.

    If the nibble's top bit is set, it is eight copies of that byte's sign.
    """
    a, b, selector = tl.cast(a, tl.uint32), tl.cast(b, tl.uint32), tl.cast(selector, tl.uint32)
    if not _INTERPRETED and tl.target_info.is_cuda():
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, selector], tl.uint32, True, 1
        )
    else:
        both = a.to(tl.uint64) | b.to(tl.uint64) << 32
        result = both & 0
        for i in tl.static_range(4):
            byte = both >> (selector >> 4 * i & 7) * 8 & 255
            result |= tl.where(selector >> 4 * i & 8 == 0, byte, (byte >> 7) * 255) << 8 * i
        return result.to(tl.uint32)


@triton.jit
def signed_byte(word: Block, BYTE: tl.constexpr) -> Block:
    """As float32, in one instruction."""
    if not _INTERPRETED and tl.target_info.is_cuda():
        ASM: tl.constexpr = _signed_byte_ptx(BYTE)
        return tl.inline_asm_elementwise(ASM, "=f,r", [word], tl.float32, True, 1)
    else:
        return (word >> 8 * BYTE).to(tl.uint8).to(tl.int8, bitcast=True).to(tl.float32)


@triton.constexpr_function
def _signed_byte_ptx(byte: int) -> str:
    return "{ .reg .b8 b<4>; mov.b32 {b0, b1, b2, b3}, $1; cvt.rn.f32.s8 $0, b" + str(byte) + "; }"


@triton.jit
def halves(pairs: Block, DTYPE: tl.constexpr) -> Block:
    """The two 16-bit floats of each word, in a new last dimension."""
    if not _INTERPRETED and tl.target_info.is_cuda():
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.uint16, tl.uint16), True, 1
        )
    else:
        low, high = pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)
    return tl.join(low, high).to(DTYPE, bitcast=True)


@triton.jit
def splat(x: Block, DTYPE: tl.constexpr) -> Block:
    """A word whose halves are both float32 `x`, rounded."""
    x = tl.cast(x, tl.float32)
    if not _INTERPRETED and tl.target_info.is_cuda():
        ASM: tl.constexpr = (
            "cvt.rn.bf16x2.f32 $0, $1, $1;" if DTYPE == tl.bfloat16 else "cvt.rn.f16x2.f32 $0, $1, $1;"
        )
        return tl.inline_asm_elementwise(ASM, "=r,f", [x], tl.uint32, True, 1)
    else:
        return x.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001


@triton.jit
def fma2(a: Block, b: Block, c: Block, DTYPE: tl.constexpr) -> Block:
    """`a·b + c` for both halves of each word. Subnormals are kept."""
    if not _INTERPRETED and tl.target_info.is_cuda():
        ASM: tl.constexpr = (
            "fma.rn.bf16x2 $0, $1, $2, $3;" if DTYPE == tl.bfloat16 else "fma.rn.f16x2 $0, $1, $2, $3;"
        )
        return tl.inline_asm_elementwise(ASM, "=r,r,r,r", [a, b, c], tl.uint32, True, 1)
    else:
        result = halves(a, DTYPE).to(tl.float32) * halves(b, DTYPE).to(tl.float32) + halves(c, DTYPE).to(
            tl.float32
        )
        low, high = tl.split(result.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.uint32))
        return low | high << 16


@triton.jit
def pin(x: Block) -> Block:
    """16-bit `x`, computed by now. The compiler may else put that off until its first use."""
    if not _INTERPRETED and tl.target_info.is_cuda():
        x = tl.inline_asm_elementwise("", "=r,0", [x], x.dtype, False, 2)
    return x


@triton.jit
def unbind4(x: Block) -> tl.tuple:
    """The four columns of `x[threads, 4]`."""
    even, odd = tl.split(x.reshape(x.shape[0], 2, 2))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def stack(items: tl.tuple) -> Block:
    """A power of two of `[threads]` tensors, as `[threads, len(items)]`. Each stays in its register."""
    level = items
    for _ in tl.static_range(_log2(len(items))):
        joined: tl.tuple = ()
        for i in tl.static_range(len(level) // 2):
            joined += (tl.join(level[i], level[i + len(level) // 2]),)
        level = joined
    return level[0].reshape(items[0].shape[0], len(items))


@triton.constexpr_function
def _log2(n: int) -> int:
    return n.bit_length() - 1
