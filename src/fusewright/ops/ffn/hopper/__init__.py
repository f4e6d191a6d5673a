"""The forward pass for many tokens on Hopper: a persistent, warp-specialised kernel, in Triton's Gluon.

A producer warp streams tiles of the weights through shared memory. Two or three consumer warpgroups share
them, and each takes 64 tokens at a time through GEMM, activation and GEMM. The consumers meet at no barrier,
so one's activation overlaps another's GEMMs. Triton's own pipeliner would run them in lockstep.
"""

from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fusewright.ops.ffn.hopper.consumers import TILE_M, WIDTH, consume, consume_split, schedule
from fusewright.ops.ffn.hopper.ring import Descriptor, fill, new_ring
from fusewright.ops.ffn.tiles import Config, Tiling
from fusewright.runtime.descriptors import DescriptorFactory
from fusewright.runtime.language import Constants, Pointer, Scalar
from fusewright.runtime.launch import Launch
from fusewright.runtime.op import Function


@gluon.jit(do_not_specialize=["M", "threshold"])
def ffn_hopper_kernel(
    x: Descriptor, w1: Descriptor, b1: Pointer, w2: Descriptor, b2: Pointer, residual: Pointer, seed: Pointer,
    act_seed: Pointer, out: Descriptor, M: Scalar, threshold: Scalar, scale: Scalar, act_dropout: gl.tuple,
    SKIP: gl.constexpr, B2_STRIDE: gl.constexpr, SHAPE: Constants, CFG: Constants, ACT: Constants,
) -> None:  # fmt: skip
    """Where x and `out` are float32, they are pointers."""
    w1_ring = new_ring(w1, CFG.num_stages, 1 + CFG.presplit, CFG.block_m // TILE_M)
    w2_ring = new_ring(w2, CFG.num_stages, 1 + CFG.presplit, CFG.block_m // TILE_M)
    args = x, b1, b2, residual, seed, act_seed, out, w1_ring, w2_ring, M, threshold, scale, act_dropout
    # The last two lists give the warps and registers of all partitions but the first, which is the kernel.
    if CFG.presplit:
        gl.warp_specialize(
            [
                (consume_split, (args, 0, SKIP, B2_STRIDE, SHAPE, CFG, ACT)),
                (consume_split, (args, 1, SKIP, B2_STRIDE, SHAPE, CFG, ACT)),
                (_produce, (w1, w2, w1_ring, w2_ring, M, SHAPE, CFG)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (args, 0, SKIP, B2_STRIDE, SHAPE, CFG, ACT)),
                (consume, (args, 1, SKIP, B2_STRIDE, SHAPE, CFG, ACT)),
                (consume, (args, 2, SKIP, B2_STRIDE, SHAPE, CFG, ACT)),
                (_produce, (w1, w2, w1_ring, w2_ring, M, SHAPE, CFG)),
            ],
            [4, 4, 1],
            [160, 160, 24],
        )


@gluon.jit
def _produce(
    w1: Descriptor, w2: Descriptor, w1_ring: gl.tuple, w2_ring: gl.tuple, M: Scalar, SHAPE: Constants,
    CFG: Constants,
) -> None:  # fmt: skip
    first_tile, num_tiles, stride = schedule(0, M, CFG)
    step = 0
    for _ in range(first_tile, num_tiles, stride):
        for start in range(0, SHAPE.intermediate_size, CFG.block_n):
            fill(w1_ring, step, w1, start, 0)
            if CFG.presplit:
                fill(w2_ring, step, w2, start, 0)
            else:
                fill(w2_ring, step, w2, 0, start)
            step += 1


def launcher(tiling: Tiling, out_dtype: torch.dtype, fallback: Function, **fixed: Any) -> Function:
    """Stands in for `fallback`, a launch of `ffn_kernel`, on tensors that are aligned for TMA."""
    M, shape, N = tiling.M, tiling.shape, tiling.shape.intermediate_size
    width, tile_m = WIDTH.value, TILE_M.value
    if tiling.config.presplit:
        # A third stage would fit, but is 12% slower.
        config, maxnreg = tiling.config._replace(block_m=2 * tile_m, num_warps=4, num_stages=2), 168
        descriptors = dict.fromkeys((1, 3), _descriptor([N, 2 * width], 2 * width, [config.block_n, width]))
    else:
        # The wider tile gains 4%, and takes every register.
        block_n = 64 if N % 128 or tiling.arguments["act_dropout"] else 128
        config, maxnreg = Config(3 * tile_m, block_n, 4, 256 // block_n), 128
        descriptors = {
            0: _descriptor([M, shape.in_features], shape.in_features, [tile_m, width]),
            1: _descriptor([N, shape.in_features], shape.w1_row_stride, [config.block_n, width]),
            3: _descriptor([shape.out_features, N], shape.w2_row_stride, [width, config.block_n]),
        }
        if out_dtype != torch.float32:
            descriptors[8] = _descriptor([M, shape.out_features], shape.out_features, [tile_m, width])
    fixed |= {**tiling.arguments, "CFG": config, "maxnreg": maxnreg}
    launch = Launch(ffn_hopper_kernel, (tiling.target.num_sms,), tiling.device, descriptors, **fixed)

    def run(x: Tensor, w1: Tensor, b1: Any, w2: Tensor, *others: Any) -> None:
        if (x.data_ptr() | w1.data_ptr() | w2.data_ptr()) % 16:
            fallback(x, w1, b1, w2, *others)
        else:
            launch(x, w1, b1, w2, *others[:-1])  # without the workspace

    return run


def _descriptor(shape: list[int], row_stride: int, block: list[int]) -> DescriptorFactory:
    """For a matrix of any 16-bit dtype."""
    layout = gl.NVMMASharedLayout.get_default_for(block, gl.float16)
    return lambda matrix: TensorDescriptor(matrix, shape, [row_stride, 1], block, layout)
