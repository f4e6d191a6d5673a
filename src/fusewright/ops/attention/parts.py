"""Adding up the gradients of keys and values, where each query head of a group has left its own."""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.language import Pointer, Scalar, Strides, block_indices
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, next_power_of_2


@triton.jit(do_not_specialize=["keys"])
def add_parts_kernel(
    part_k: Pointer, part_v: Pointer, grad_k: Pointer, grad_v: Pointer, keys: Scalar,
    k_strides: Strides, v_strides: Strides, HEADS: tl.constexpr, PARTS: tl.constexpr, CHANNELS: tl.constexpr,
    ROWS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """The parts are contiguous float32 `[batch, HEADS, PARTS, keys, CHANNELS]`."""
    blocks = tl.cdiv(keys, ROWS)
    pair, j = (
        (tl.program_id(0) // blocks).to(tl.int64),
        block_indices(tl.program_id(0) % blocks, ROWS)[:, None],
    )
    d = tl.arange(0, PADDED)[None, :]
    inside = (j < keys) & (d < CHANNELS)
    total_k, total_v = tl.zeros((ROWS, PADDED), tl.float32), tl.zeros((ROWS, PADDED), tl.float32)
    for part in range(PARTS):
        place = ((pair * PARTS + part) * keys + j) * CHANNELS + d
        total_k += tl.load(part_k + place, mask=inside)
        total_v += tl.load(part_v + place, mask=inside)
    b, head = pair // HEADS, pair % HEADS
    tl.store(grad_k + b * k_strides[0] + head * k_strides[1] + j * k_strides[2] + d, total_k, mask=inside)
    tl.store(grad_v + b * v_strides[0] + head * v_strides[1] + j * v_strides[2] + d, total_v, mask=inside)


def parts_adder(k: Tensor, parts: int, k_strides: tuple[int, ...], v_strides: tuple[int, ...]) -> Launch:
    batch, heads, keys, channels = k.shape
    padded = next_power_of_2(channels)
    rows = max(1024 // padded, 1)
    sizes = {
        "keys": keys,
        "HEADS": heads,
        "PARTS": parts,
        "CHANNELS": channels,
        "ROWS": rows,
        "PADDED": padded,
    }
    grid = (batch * heads * cdiv(keys, rows),)
    return Launch(add_parts_kernel, grid, k.device, k_strides=k_strides, v_strides=v_strides, **sizes)
