"""The recurrent layers in plain PyTorch, one work item at a time."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.llm.backends.paged_kv import LayerState, PagedKV
from fusewright.llm.engine.runner import WorkItem
from fusewright.llm.models.weights import GatedDelta, ShortConv
from fusewright.ops.gated_delta_rule import reference as delta_rule
from fusewright.ops.rms_norm import rms_norm
from fusewright.ops.short_conv.reference import convolve
from fusewright.runtime.layout import upcast


def gated_delta(
    kv: PagedKV, items: Sequence[WorkItem], qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: GatedDelta
) -> Tensor:
    spec, outputs = layer.spec, []
    g, beta = -upcast(layer.a_log).exp() * F.softplus(upcast(a) + layer.dt_bias), upcast(b).sigmoid()
    for rows, start, source, target in _segments(kv, items, layer.cache_index):
        mixed = F.silu(_convolve(qkv[rows], start, source, target, layer.conv, None))
        q, k, v = mixed.split((spec.k_size, spec.k_size, spec.v_size), 1)
        q, k = (x.unflatten(1, (-1, spec.k_head_dim)) for x in (q, k))
        v = v.unflatten(1, (-1, spec.v_head_dim))
        before, after = (x.matrix.view(-1, spec.k_head_dim, spec.v_head_dim) for x in (source, target))
        if start and len(mixed) == 1:
            out = delta_rule.step(q[0], k[0], v[0], g[rows.start], beta[rows.start], after.copy_(before))[
                None
            ]
        else:
            (out,), (state,) = delta_rule.gated_delta_rule(
                q[None], k[None], v[None], g[None, rows], beta[None, rows], before[None] if start else None
            )
            after.copy_(state)
        outputs.append(out)
    out = rms_norm(torch.cat(outputs), upcast(layer.out_norm.weight), layer.out_norm.eps).flatten(1)
    return (out * F.silu(upcast(z))).to(z.dtype)


def short_conv(kv: PagedKV, items: Sequence[WorkItem], bcx: Tensor, layer: ShortConv) -> Tensor:
    b, c, x = upcast(bcx).chunk(3, 1)
    outputs = [
        _convolve(b[rows] * x[rows], start, source, target, layer.conv, layer.conv_bias)
        for rows, start, source, target in _segments(kv, items, layer.cache_index)
    ]
    return (c * torch.cat(outputs)).to(bcx.dtype)


def _segments(
    kv: PagedKV, items: Sequence[WorkItem], layer_index: int
) -> Iterator[tuple[slice, int, LayerState, LayerState]]:
    """Each item, cut at its snapshots: the rows, the first position, and the states before and after."""
    row = 0
    for item in items:
        start, source = item.start, item.request.pages.state_at(item.start)
        for end, target in (*item.snapshots, (item.end, item.request.pages.state_at(item.end))):
            before, after = kv.state_view(source, layer_index), kv.state_view(target, layer_index)
            if end == start:
                after.matrix.copy_(before.matrix)
                after.conv.copy_(before.conv)
            else:
                yield slice(row, row + end - start), start, before, after
            row, start, source = row + end - start, end, target


def _convolve(
    x: Tensor, start: int, source: LayerState, target: LayerState, weight: Tensor, bias: Tensor | None
) -> Tensor:
    width, end = weight.shape[2], start + len(x)
    history = source.conv.roll(-start, 0)[1:]
    history[: max(width - 1 - start, 0)] = 0
    padded = torch.cat((history, x))
    target.conv.copy_(padded[-width:].roll(end, 0))
    return convolve(padded, weight[:, 0], bias)
