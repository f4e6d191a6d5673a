"""The low-rank products of a group of adapters, one launch for each of `TorchProducts`' methods.

The kernels round float32 adapters as they load them, and write their gradients in float32, so no cast is
launched. `low` is `[M, count × BLOCK_R]`: each adapter's columns are padded with zeros, and already scaled.
A program picks its adapter at run time, so layers of all widths share the compiled kernels.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.hf.lora_products import Adapter
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Constants, Pointer, Scalar, block_indices, dot
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, mma_size
from fusewright.runtime.target import Target, target_of


class Tile(NamedTuple):
    block_m: int  # tokens
    block_n: int  # features
    num_warps: int
    num_stages: int


class Tiles(NamedTuple):
    shrink: Tile
    expand: Tile
    gradients: Tile


def config(M: int, block_r: int, target: Target) -> Tiles:
    """Tuned on an H100. Elsewhere they are only chosen to fit 64 KiB of shared memory."""
    block_m, expand = 64 if M > 2048 else 16, Tile(64, 128, 4, 1)
    if not target.has_large_smem:
        return Tiles(Tile(block_m, 2048 // block_r, 4, 3), expand, Tile(64, 64, 4, 3))
    return Tiles(Tile(block_m, 128, 4, 4 if block_r == 16 else 3), expand, Tile(64, 64, 4, 6))


@triton.jit(do_not_specialize=["M"])
def lora_shrink_kernel(
    xs: tl.tuple, weights: tl.tuple, low: Pointer, M: Scalar, widths: tl.tuple, ranks: tl.tuple,
    scales: tl.tuple, IS_B: tl.constexpr, BLOCK_R: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    """low[i] = scales[i] · xs[i] @ weights[i]. Neighbouring programs read the same rows of a shared input."""
    index, m = tl.program_id(0) % len(xs), block_indices(tl.program_id(0) // len(xs), TILE.block_m)[:, None]
    x, weight, width, rank = (
        _pick(xs, index),
        _pick(weights, index),
        _pick(widths, index),
        _pick(ranks, index),
    )
    r, acc = tl.arange(0, BLOCK_R)[None, :], tl.zeros((TILE.block_m, BLOCK_R), tl.float32)
    for start in range(0, width, TILE.block_n):
        n = start + tl.arange(0, TILE.block_n)
        rows = tl.load(x + m * width + n[None, :], mask=(m < M) & (n[None, :] < width), other=0.0)
        acc = dot(rows, _load_adapter(weight, n[:, None], r, width, rank, IS_B).to(rows.dtype), acc)
    tl.store(low + (m * len(xs) + index) * BLOCK_R + r, acc * _pick(scales, index), mask=m < M)


@triton.jit(do_not_specialize=["M"])
def lora_expand_kernel(
    low: Pointer, all_b: tl.tuple, biases: tl.tuple, outs: tl.tuple, M: Scalar, widths: tl.tuple,
    ranks: tl.tuple, num_n_blocks: Scalar, BLOCK_R: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    """outs[i] = low[i] @ all_b[i].T + biases[i]"""
    index, n = _find_columns(tl.program_id(0) % num_n_blocks, widths, TILE.block_n)
    m, n = block_indices(tl.program_id(0) // num_n_blocks, TILE.block_m)[:, None], n[None, :]
    width, rows = _pick(widths, index), _load_low(low, m, index, M, len(outs), BLOCK_R)
    b = _load_adapter(
        _pick(all_b, index), n, tl.arange(0, BLOCK_R)[:, None], width, _pick(ranks, index), True
    )
    acc = dot(rows, b.to(rows.dtype), None)
    for i in tl.static_range(len(outs)):
        if biases[i] is not None:
            acc += tl.load(biases[i] + n, mask=(index == i) & (n < width), other=0.0)
    tl.store(_pick(outs, index) + m * width + n, acc, mask=(m < M) & (n < width))


@triton.jit(do_not_specialize=["M"])
def lora_input_gradient_kernel(
    grad_low: Pointer, all_a: tl.tuple, masks: tl.tuple, grad_x: Pointer, M: Scalar, width: Scalar,
    ranks: tl.tuple, BLOCK_R: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    """grad_x = Σ masks[i] · (grad_low[i] @ all_a[i])"""
    num_n_blocks = tl.cdiv(width, TILE.block_n)
    m = block_indices(tl.program_id(0) // num_n_blocks, TILE.block_m)[:, None]
    n = tl.program_id(0) % num_n_blocks * TILE.block_n + tl.arange(0, TILE.block_n)[None, :]
    acc, in_bounds = tl.zeros((TILE.block_m, TILE.block_n), tl.float32), (m < M) & (n < width)
    for i in tl.static_range(len(all_a)):
        rows = _load_low(grad_low, m, i, M, len(all_a), BLOCK_R)
        a = _load_adapter(all_a[i], n, tl.arange(0, BLOCK_R)[:, None], width, ranks[i], False).to(rows.dtype)
        if masks[i] is None:
            acc = dot(rows, a, acc)
        else:
            acc += tl.where(tl.load(masks[i] + m * width + n, mask=in_bounds), dot(rows, a, None), 0.0)
    tl.store(grad_x + m * width + n, acc, mask=in_bounds)


@triton.jit(do_not_specialize=["M"])
def lora_adapter_gradients_kernel(
    xs: tl.tuple, low: Pointer, grad_low: Pointer, outs: tl.tuple, M: Scalar, widths: tl.tuple,
    ranks: tl.tuple, BLOCK_R: tl.constexpr, TILE: Constants,
) -> None:  # fmt: skip
    """Each adapter has two entries in `xs`, `outs` and `widths`. A width of 0 skips one.

    The first is for `a`, whose gradient is grad_low.T @ input, and the second for `b`: grad_out.T @ low.
    """
    index, n = _find_columns(tl.program_id(0), widths, TILE.block_n)
    x, width, rank, is_b = _pick(xs, index), _pick(widths, index), _pick(ranks, index // 2), index % 2 == 1
    narrow, acc = tl.where(is_b, low, grad_low), tl.zeros((TILE.block_n, BLOCK_R), tl.float32)
    for block in range(tl.cdiv(M, TILE.block_m)):
        m = block_indices(block, TILE.block_m)[:, None]
        rows = tl.load(x + m * width + n[None, :], mask=(m < M) & (n[None, :] < width), other=0.0)
        acc = dot(rows.T, _load_low(narrow, m, index // 2, M, len(ranks), BLOCK_R), acc)
    n, r = n[:, None], tl.arange(0, BLOCK_R)[None, :]
    offsets = tl.where(is_b, n * rank + r, r * width + n)
    tl.store(_pick(outs, index) + offsets, acc, mask=(n < width) & (r < rank))


@triton.jit
def _pick(items: tl.tuple, index: Scalar) -> Scalar:
    found = items[0]
    for i in tl.static_range(1, len(items)):
        found = tl.where(index == i, items[i], found)
    return found


@triton.jit
def _find_columns(block: Scalar, widths: tl.tuple, BLOCK: tl.constexpr) -> tl.tuple:
    """Of matrices side by side, each padded to whole blocks: the one that has `block`, and its columns."""
    index, first, end = 0, 0, 0
    for i in tl.static_range(len(widths) - 1):
        end += (widths[i] + BLOCK - 1) // BLOCK
        index, first = tl.where(block >= end, i + 1, index), tl.where(block >= end, end, first)
    return index, (block - first) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _load_adapter(
    weight: Pointer, n: Block, r: Block, width: Scalar, rank: Scalar, IS_B: tl.constexpr
) -> Block:
    offsets = n * rank + r if IS_B else r * width + n
    return tl.load(weight + offsets, mask=(n < width) & (r < rank), other=0.0)


@triton.jit
def _load_low(
    low: Pointer, m: Block, index: Scalar, M: Scalar, COUNT: tl.constexpr, BLOCK_R: tl.constexpr
) -> Block:
    return tl.load(
        low + (m * COUNT + index) * BLOCK_R + tl.arange(0, BLOCK_R)[None, :], mask=m < M, other=0.0
    )


class TritonProducts:
    """`TorchProducts` for inputs of one shape. Every tensor must be contiguous."""

    def __init__(
        self, shape: torch.Size, dtype: torch.dtype, device: torch.device, adapters: Sequence[Adapter]
    ) -> None:
        M, K, count = shape[:-1].numel(), shape[-1], len(adapters)
        widths, ranks = zip(*[adapter.b.shape for adapter in adapters], strict=True)
        block_r = mma_size(max(ranks))
        tiles = config(M, block_r, target_of(device))
        ranks = tuple(map(tl.constexpr, ranks))  # or the rows of a `b` of rank 8 would not be vectorised

        def launch(kernel: Any, tile: Tile, num_programs: int, **fixed: Any) -> Launch:
            fixed |= {"num_warps": tile.num_warps, "num_stages": tile.num_stages}
            return Launch(
                kernel, (num_programs,), device, M=M, ranks=ranks, BLOCK_R=block_r, TILE=tile, **fixed
            )

        def shrink(widths: tuple[int, ...], scales: list[float], is_b: bool) -> Launch:
            options = {"widths": widths, "scales": tuple(map(float, scales)), "IS_B": is_b}
            return launch(lora_shrink_kernel, tiles.shrink, count * cdiv(M, tiles.shrink.block_m), **options)

        self._shrink = shrink((K,) * count, [adapter.scale for adapter in adapters], False)
        self._low_gradient = shrink(widths, [each.scale / (1 - each.dropout) for each in adapters], True)

        tile = tiles.expand
        num_m_blocks, num_n_blocks = cdiv(M, tile.block_m), sum(cdiv(N, tile.block_n) for N in widths)
        self._expand = launch(
            lora_expand_kernel, tile, num_m_blocks * num_n_blocks, widths=widths, num_n_blocks=num_n_blocks
        )
        self._input_gradient = launch(
            lora_input_gradient_kernel, tile, num_m_blocks * cdiv(K, tile.block_n), width=K
        )

        matrices = [matrix for adapter in adapters for matrix in (adapter.a, adapter.b)]
        trained = tuple(each.shape[1 - i % 2] * each.requires_grad for i, each in enumerate(matrices))
        num_programs = sum(cdiv(width, tiles.gradients.block_n) for width in trained)
        self._gradients = launch(lora_adapter_gradients_kernel, tiles.gradients, num_programs, widths=trained)

        self._new_low = allocator((M, count * block_r), dtype, device)
        self._new_grad_x = allocator((M, K), dtype, device)
        self._new_gradients = [allocator(matrix.shape, matrix.dtype, device) for matrix in matrices]

    def shrink(self, xs: tuple[Tensor, ...], all_a: tuple[Tensor, ...]) -> Tensor:
        self._shrink(xs, all_a, low := self._new_low())
        return low

    def expand(
        self, low: Tensor, all_b: tuple[Tensor, ...], biases: tuple[Any, ...], outs: tuple[Tensor, ...]
    ) -> None:
        self._expand(low, all_b, biases, outs)

    def low_gradient(self, grads: tuple[Tensor, ...], all_b: tuple[Tensor, ...]) -> Tensor:
        self._low_gradient(grads, all_b, grad_low := self._new_low())
        return grad_low

    def input_gradient(self, grad_low: Tensor, all_a: tuple[Tensor, ...], masks: tuple[Any, ...]) -> Tensor:
        self._input_gradient(grad_low, all_a, masks, grad_x := self._new_grad_x())
        return grad_x

    def adapter_gradients(self, xs: tuple[Tensor, ...], low: Tensor, grad_low: Tensor) -> Sequence[Any]:
        self._gradients(xs, low, grad_low, outs := tuple([new() for new in self._new_gradients]))
        return outs
