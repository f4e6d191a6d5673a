"""The launches of attention and of its gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.attention import cudnn, documents
from fusewright.ops.attention.backward import key_gradient_kernel, query_gradient_kernel
from fusewright.ops.attention.config import Tile, config
from fusewright.ops.attention.forward import attention_kernel
from fusewright.ops.attention.layout import Operand, grain, reader, steps, strides_like
from fusewright.ops.attention.parts import parts_adder
from fusewright.ops.attention.reference import Options
from fusewright.ops.attention.tiles import Settings
from fusewright.ops.dropout_add.reference import threshold_and_scale
from fusewright.runtime.allocation import allocator
from fusewright.runtime.descriptors import DescriptorFactory, tma_descriptor
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, mma_size
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of

CACHED = 24 * 2**20  # bytes of keys and values that the blocks running at one time should share


class _Problem:
    """What the three launches have in common."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, tiny: bool = False
    ) -> None:
        self.batch, self.heads, self.queries, channels = q.shape
        self.keys, self.group = k.shape[2], self.heads // k.shape[1]
        self.device = q.device
        self.target = target_of(q.device)
        self.operands = [Operand(x) for x in (q, k, v)]
        padded, short, cap = mma_size(channels), q.element_size() == 2, options.softcap
        mask_rows = mask is not None and mask.shape[2] > 1
        plain = mask is None and not (cap or options.dropout_p)
        self.tiles = config(
            channels, q.element_size(), self.target, plain=plain, mask_rows=mask_rows, tiny=tiny
        )
        self.head_bytes = 2 * max(self.keys, self.queries) * channels * q.element_size()
        additive = mask is not None and mask.is_floating_point()
        self.settings: dict[str, Any] = {
            "heads": self.heads,
            "group": self.group,
            "channels": channels,
            "padded": padded,
            "grain": grain(q),
            "precision": "ieee" if short else self.target.float32_precision,
            "cap": "none" if cap is None else "quick" if short and cap <= 256 else "exact",
            "raw": short and cap is None and not additive and options.scale > 1e-30,
            "mask_rows": mask_rows,
            "described": self.tiles.described,
        }
        before, after = options.reach(self.queries, self.keys)
        threshold, kept_scale = threshold_and_scale(options.dropout_p)
        self.numbers = {
            "queries": self.queries,
            "keys": self.keys,
            "before": before,
            "after": after,
            "scale": float(options.scale),
            "softcap": float(cap or 1),
            "threshold": threshold,
            "kept_scale": float(kept_scale),
            "mask_layout": None if mask is None else (*steps(mask.shape, mask.stride()), self.keys),
        }

    def launcher(
        self, kernel: Any, tile: Tile, operands: list[Operand], owns: tuple[int, ...], *, length: int,
        pairs: int, sharing: float, strides: list[tuple[int, ...]], notes: DescriptorFactory | None = None,
        **more: Any,
    ) -> Launch:  # fmt: skip
        """Blocks split the operands in `owns`, of that `length`. `sharing` pairs walk along one head."""
        described = {} if notes is None else {kernel.arg_names.index("notes"): notes}
        for i, operand in enumerate(operands):
            block = (1, 1, tile.own if i in owns else tile.tile, self.settings["padded"])
            described |= (
                {i: tma_descriptor(operand.shape, operand.full, block)} if self.tiles.described else {}
            )
        return Launch(
            kernel,
            (pairs * cdiv(length, tile.own),),
            self.device,
            described,
            pairs=pairs,
            together=min(max(int(CACHED // self.head_bytes * sharing), int(sharing), 1), pairs),
            strides=(*[operand.strides for operand in operands], *strides),
            S=Settings(tile.own, tile.tile, **self.settings),
            num_warps=tile.warps,
            num_stages=tile.stages,
            **({"maxnreg": tile.registers} if tile.registers else {}),
            **self.numbers,
            **more,
        )


def _result(x: Tensor) -> tuple[Callable[[], Tensor], tuple[int, ...]]:
    strides = strides_like(x)
    return allocator(x.shape, x.dtype, x.device, strides), steps(x.shape, strides)[:3]


def plan(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, _: Any, *rest: Any
) -> Function:
    options, (new_out, out_strides) = Options(*rest), _result(q)
    new_record = allocator((2, *q.shape[:3]), torch.float32, q.device)
    if not q.numel() or not k.numel():
        return lambda *args: (new_out().zero_(), new_record().zero_())
    problem, find = _Problem(q, k, v, mask, options), documents.finder(cu_seqlens, k.shape[2])
    read = reader(problem.operands)
    launch = problem.launcher(
        attention_kernel,
        problem.tiles.forward,
        problem.operands,
        owns=(0,),
        length=problem.queries,
        pairs=problem.batch * problem.heads,
        sharing=problem.group,
        strides=[out_strides],
    )

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Any, cu_seqlens: Any, seed: Any, *_: Any) -> Any:
        out, record = new_out(), new_record()
        launch(*read(q, k, v), mask, find(cu_seqlens), seed, out, record)
        return out, record

    return cudnn.or_else(run, cudnn.forward, q, k, v, mask, cu_seqlens, options)


def plan_backward(
    grad: Tensor, out: Tensor, record: Tensor, for_mask: bool, q: Tensor, k: Tensor, v: Tensor, mask: Any,
    cu_seqlens: Tensor | None, _: Any, *rest: Any,
) -> Function:  # fmt: skip
    options, results = Options(*rest), [_result(x) for x in (q, k, v)]
    if not q.numel() or not k.numel():
        new_mask = allocator(mask.shape if for_mask else (0,), (mask if for_mask else q).dtype, q.device)
        return lambda *args: (*[new().zero_() for new, _ in results], new_mask().zero_())
    # A tiny pass would only wait for the host to hand over its nine descriptors.
    tiny = options.is_auto and max(q.shape[2], k.shape[2]) <= 128 and q.numel() * k.shape[2] <= 2**26
    problem, find = _Problem(q, k, v, mask, options, tiny), documents.finder(cu_seqlens, k.shape[2])
    operands = [*problem.operands, Operand(grad)]
    out_operand = Operand(out)
    pairs = problem.batch * problem.heads
    for_queries = problem.launcher(
        query_gradient_kernel,
        problem.tiles.queries,
        operands,
        owns=(0, 3),
        length=problem.queries,
        pairs=pairs,
        sharing=problem.group,
        strides=[out_operand.strides, results[0][1]],
    )

    # A block sums over a key head's whole group, unless that would leave too few blocks to fill the card,
    # each with a longer walk than one more launch takes.
    tile = problem.tiles.keys
    blocks = problem.batch * k.shape[1] * cdiv(problem.keys, tile.own)
    processors, walk = problem.target.num_sms, problem.queries * problem.group
    parts = 1 if blocks * tile.own >= 192 * processors or walk <= 11 * processors else problem.group
    shape = (problem.batch, k.shape[1] * parts, *k.shape[2:])
    whole, decomposition = (
        [results[1][1], results[2][1]],
        [torch.empty(shape, device="meta").stride()[:3]] * 2,
    )
    new_part, add_parts = allocator(shape, torch.float32, q.device), parts_adder(k, parts, *whole)
    room = cdiv(problem.queries, 16) * 16
    new_notes, nothing = allocator((3 * pairs, room), torch.float32, q.device), q.new_empty(0)
    for_keys = problem.launcher(
        key_gradient_kernel,
        tile,
        operands,
        owns=(1, 2),
        length=problem.keys,
        pairs=shape[0] * shape[1],
        sharing=parts / problem.group,
        strides=whole if parts == 1 else decomposition,
        notes=tma_descriptor((3 * pairs, room), (room, 1), (1, tile.tile))
        if problem.tiles.described
        else None,
        SUMMED=problem.group // parts,
    )
    read, (new_q, new_k, new_v) = reader([*operands, out_operand]), [new for new, _ in results]

    def run(grad: Tensor, out: Tensor, record: Tensor, _: bool, *args: Any) -> tuple[Tensor, ...]:
        q, k, v, mask, cu_seqlens, seed = args[:6]
        q, k, v, grad, out = read(q, k, v, grad, out)
        inputs = (q, k, v, grad, mask, find(cu_seqlens), seed)
        grad_q, grad_k, grad_v, notes = new_q(), new_k(), new_v(), new_notes()
        grad_scores = record.new_zeros(*q.shape[:3], k.shape[2]) if for_mask else None
        for_queries(*inputs, out, record.contiguous(), notes, grad_q, grad_scores)
        if parts == 1:
            for_keys(*inputs, notes, grad_k, grad_v)
        else:
            for_keys(*inputs, notes, part_k := new_part(), part_v := new_part())
            add_parts(part_k, part_v, grad_k, grad_v)
        grad_mask = nothing if grad_scores is None else grad_scores.sum_to_size(mask.shape).to(mask.dtype)
        return grad_q, grad_k, grad_v, grad_mask

    return cudnn.or_else(run, cudnn.backward, q, k, v, mask, cu_seqlens, options)
