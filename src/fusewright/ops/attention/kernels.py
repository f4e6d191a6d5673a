"""Launch plans for attention's forward and backward passes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.attention import cudnn, gqa_reduce
from fusewright.ops.attention.backward import attention_dkdv_kernel, attention_dq_kernel
from fusewright.ops.attention.config import Tile, config
from fusewright.ops.attention.forward import attention_kernel
from fusewright.ops.attention.layout import (
    Operand,
    broadcast_strides,
    plan_operands,
    strides_like,
    vector_size,
)
from fusewright.ops.attention.reference import Options
from fusewright.ops.attention.tiles import KernelConfig
from fusewright.ops.attention.varlen import plan_seq_bounds
from fusewright.ops.dropout_add.reference import threshold_and_scale
from fusewright.runtime.allocation import allocator
from fusewright.runtime.descriptors import DescriptorFactory, tma_descriptor
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, mma_size
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of

L2_BUDGET = 24 * 2**20  # bytes of K and V that concurrent programs should share


class _Problem:
    """What the forward, dq and dk/dv launches have in common."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, tiny: bool = False
    ) -> None:
        self.batch, self.num_heads, self.seqlen_q, head_dim = q.shape
        self.num_kv_heads, self.seqlen_k = k.shape[1:3]
        self.group_size = self.num_heads // self.num_kv_heads
        self.device = q.device
        self.target = target_of(q.device)
        self.operands = {"q": Operand(q), "k": Operand(k), "v": Operand(v)}
        is_16bit, softcap = q.element_size() == 2, options.softcap
        per_query_mask = mask is not None and mask.shape[2] > 1
        plain = mask is None and not (softcap or options.dropout_p)
        self.tiles = config(
            head_dim, q.element_size(), self.target, plain=plain, per_query_mask=per_query_mask, tiny=tiny
        )
        self.head_bytes = 2 * max(self.seqlen_k, self.seqlen_q) * head_dim * q.element_size()
        additive_mask = mask is not None and mask.is_floating_point()
        self.constants: dict[str, Any] = {
            "num_heads": self.num_heads,
            "group_size": self.group_size,
            "head_dim": head_dim,
            "block_d": mma_size(head_dim),
            "vector_size": vector_size(q),
            "precision": "ieee" if is_16bit else self.target.float32_precision,
            "softcap_mode": "none" if softcap is None else "fast" if is_16bit and softcap <= 256 else "exact",
            "fold_scale": is_16bit and softcap is None and not additive_mask and options.scale > 1e-30,
            "per_query_mask": per_query_mask,
            "use_tma": self.tiles.use_tma,
        }
        window_left, window_right = options.window_size(self.seqlen_q, self.seqlen_k)
        dropout_threshold, dropout_scale = threshold_and_scale(options.dropout_p)
        mask_layout = None if mask is None else (*broadcast_strides(mask.shape, mask.stride()), self.seqlen_k)
        self.scalars = {
            "seqlen_q": self.seqlen_q,
            "seqlen_k": self.seqlen_k,
            "window_left": window_left,
            "window_right": window_right,
            "scale": float(options.scale),
            "softcap": float(softcap or 1),
            "dropout_threshold": dropout_threshold,
            "dropout_scale": float(dropout_scale),
            "mask_layout": mask_layout,
        }

    def launcher(
        self, kernel: Any, tile: Tile, operands: dict[str, Operand], *, batch_heads: int, num_blocks: int,
        l2_reuse: float, extra_strides: list[tuple[int, ...]], row_stats: DescriptorFactory | None = None,
        **constexprs: Any,
    ) -> Launch:  # fmt: skip
        """`num_blocks` programs for each of `batch_heads`, of which `l2_reuse` loop over the same head.

        `operands` are the matmul inputs, by parameter name. `extra_strides` follow theirs in `strides`.
        """
        descriptors = {} if row_stats is None else {kernel.arg_names.index("row_stats"): row_stats}
        if self.tiles.use_tma:
            for name, operand in operands.items():
                block = (
                    1,
                    1,
                    tile.block_n if name in ("k", "v") else tile.block_m,
                    self.constants["block_d"],
                )
                descriptors[kernel.arg_names.index(name)] = tma_descriptor(
                    operand.shape, operand.strides, block
                )
        return Launch(
            kernel,
            (batch_heads * num_blocks,),
            self.device,
            descriptors,
            batch_heads=batch_heads,
            swizzle=min(max(int(L2_BUDGET // self.head_bytes * l2_reuse), int(l2_reuse), 1), batch_heads),
            strides=(*[operand.kernel_strides for operand in operands.values()], *extra_strides),
            CFG=KernelConfig(tile.block_m, tile.block_n, **self.constants),
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            **({"maxnreg": tile.maxnreg} if tile.maxnreg else {}),
            **self.scalars,
            **constexprs,
        )


def _output_like(x: Tensor) -> tuple[Callable[[], Tensor], tuple[int, ...]]:
    """An allocator, and the strides to give the kernel."""
    strides = strides_like(x)
    return allocator(x.shape, x.dtype, x.device, strides), broadcast_strides(x.shape, strides)[:3]


def plan(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, seed: Tensor | None,
    *option_values: Any,
) -> Function:  # fmt: skip
    options, (new_out, out_strides) = Options(*option_values), _output_like(q)
    new_lse = allocator((2, *q.shape[:3]), torch.float32, q.device)
    if not q.numel() or not k.numel():
        return lambda *args: (new_out().zero_(), new_lse().zero_())
    problem, seq_bounds = _Problem(q, k, v, mask, options), plan_seq_bounds(cu_seqlens, k.shape[2])
    prepare = plan_operands([*problem.operands.values()])
    launch = problem.launcher(
        attention_kernel,
        problem.tiles.forward,
        problem.operands,
        batch_heads=problem.batch * problem.num_heads,
        num_blocks=cdiv(problem.seqlen_q, problem.tiles.forward.block_m),
        l2_reuse=problem.group_size,
        extra_strides=[out_strides],
    )

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Any, cu_seqlens: Any, seed: Any, *_: Any) -> Any:
        out, lse = new_out(), new_lse()
        launch(*prepare(q, k, v), mask, seq_bounds(cu_seqlens), seed, out, lse)
        return out, lse

    return cudnn.dispatcher(run, cudnn.forward, q, k, v, mask, cu_seqlens, options)


def _num_gqa_splits(problem: _Problem) -> int:
    """How many dk/dv programs share a block of keys: 1, or one for each query head of the group.

    It splits only if there are too few programs to fill the GPU, and each one's loop over the whole group
    would take longer than the extra launch that reduces the splits.
    """
    block_n, num_sms = problem.tiles.dkdv.block_n, problem.target.num_sms
    num_programs = problem.batch * problem.num_kv_heads * cdiv(problem.seqlen_k, block_n)
    fills_gpu = num_programs * block_n >= 192 * num_sms
    short_loop = problem.seqlen_q * problem.group_size <= 11 * num_sms
    return 1 if fills_gpu or short_loop else problem.group_size


def plan_backward(
    dout: Tensor, out: Tensor, lse: Tensor, needs_dmask: bool, q: Tensor, k: Tensor, v: Tensor, mask: Any,
    cu_seqlens: Tensor | None, seed: Tensor | None, *option_values: Any,
) -> Function:  # fmt: skip
    options = Options(*option_values)
    (new_dq, dq_strides), (new_dk, dk_strides), (new_dv, dv_strides) = map(_output_like, (q, k, v))
    if not q.numel() or not k.numel():
        shape, dtype = (mask.shape, mask.dtype) if needs_dmask else ((0,), q.dtype)
        new_dmask = allocator(shape, dtype, q.device)
        return lambda *args: (new_dq().zero_(), new_dk().zero_(), new_dv().zero_(), new_dmask().zero_())
    # A tiny backward pass would be host-bound on passing its nine TMA descriptors.
    tiny = options.is_auto and max(q.shape[2], k.shape[2]) <= 128 and q.numel() * k.shape[2] <= 2**26
    problem, seq_bounds = _Problem(q, k, v, mask, options, tiny), plan_seq_bounds(cu_seqlens, k.shape[2])
    operands, out_operand = {**problem.operands, "dout": Operand(dout)}, Operand(out)
    prepare = plan_operands([*operands.values(), out_operand])
    batch_heads, tiles = problem.batch * problem.num_heads, problem.tiles
    launch_dq = problem.launcher(
        attention_dq_kernel,
        tiles.dq,
        operands,
        batch_heads=batch_heads,
        num_blocks=cdiv(problem.seqlen_q, tiles.dq.block_m),
        l2_reuse=problem.group_size,
        extra_strides=[out_operand.kernel_strides, dq_strides],
    )

    num_splits = _num_gqa_splits(problem)
    partial_shape = (problem.batch, problem.num_kv_heads * num_splits, *k.shape[2:])
    partial_strides = torch.empty(partial_shape, device="meta").stride()[:3]
    new_partial = allocator(partial_shape, torch.float32, q.device)
    reduce_splits = gqa_reduce.launcher(k, num_splits, dk_strides, dv_strides)
    padded_len = cdiv(problem.seqlen_q, 16) * 16
    stats_shape = (3 * batch_heads, padded_len)
    new_row_stats, empty = allocator(stats_shape, torch.float32, q.device), q.new_empty(0)
    launch_dkdv = problem.launcher(
        attention_dkdv_kernel,
        tiles.dkdv,
        operands,
        batch_heads=problem.batch * problem.num_kv_heads * num_splits,
        num_blocks=cdiv(problem.seqlen_k, tiles.dkdv.block_n),
        l2_reuse=num_splits / problem.group_size,
        extra_strides=[dk_strides, dv_strides] if num_splits == 1 else [partial_strides, partial_strides],
        row_stats=tma_descriptor(stats_shape, (padded_len, 1), (1, tiles.dkdv.block_m))
        if tiles.use_tma
        else None,
        HEADS_PER_PROGRAM=problem.group_size // num_splits,
    )

    def run(
        dout: Tensor, out: Tensor, lse: Tensor, needs_dmask: bool, q: Tensor, k: Tensor, v: Tensor, mask: Any,
        cu_seqlens: Any, seed: Any, *_: Any,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        q, k, v, dout, out = prepare(q, k, v, dout, out)
        inputs = (q, k, v, dout, mask, seq_bounds(cu_seqlens), seed)
        dq, dk, dv, row_stats = new_dq(), new_dk(), new_dv(), new_row_stats()
        dscores = lse.new_zeros(*q.shape[:3], k.shape[2]) if needs_dmask else None
        launch_dq(*inputs, out, lse.contiguous(), row_stats, dq, dscores)
        if num_splits == 1:
            launch_dkdv(*inputs, row_stats, dk, dv)
        else:
            launch_dkdv(*inputs, row_stats, dk_partial := new_partial(), dv_partial := new_partial())
            reduce_splits(dk_partial, dv_partial, dk, dv)
        dmask = empty if dscores is None else dscores.sum_to_size(mask.shape).to(mask.dtype)
        return dq, dk, dv, dmask

    return cudnn.dispatcher(run, cudnn.backward, q, k, v, mask, cu_seqlens, options)
