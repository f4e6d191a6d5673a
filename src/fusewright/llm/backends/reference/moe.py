"""Routing, and the experts' weighted sum, in plain PyTorch. Only the chosen experts are multiplied."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.llm.models.weights import ExpertLinear, Linear, MoE
from fusewright.ops.quantized_linear import QuantizedWeight
from fusewright.runtime.layout import upcast


def route(x: Tensor, moe: MoE) -> tuple[Tensor, Tensor]:
    """The experts' weights and indices, each `[tokens, top_k]`. In 16 bits, logits would often tie."""
    spec, router = moe.spec, moe.router
    bias = None if router.bias is None else upcast(router.bias)
    logits = F.linear(upcast(x), upcast(router.weight), bias) * spec.router_scale
    scores = logits.softmax(1) if spec.scoring == "softmax" else logits.sigmoid()
    ids = (logits if moe.selection_bias is None else scores + moe.selection_bias).topk(spec.top_k).indices
    weights = scores.gather(1, ids)
    if spec.renormalize:
        weights /= weights.sum(1, keepdim=True) + spec.renormalize_eps
    if moe.expert_scales is not None:
        weights *= moe.expert_scales[ids]
    return weights * spec.routed_scale, ids


def weighted_sum(x: Tensor, weights: Tensor, ids: Tensor, expert: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Each expert runs once, on all its tokens. They add up in order, in the dtype of `weights`."""
    sorted_ids, order = ids.flatten().sort(stable=True)
    chosen, counts = (t.tolist() for t in sorted_ids.unique_consecutive(return_counts=True))
    tokens, weights = (order // ids.shape[1]).split(counts), weights.view(-1, 1)[order]
    out = torch.zeros_like(x, dtype=weights.dtype)
    for index, rows, scale in zip(chosen, tokens, weights.split(counts), strict=True):
        out.index_add_(0, rows, expert(index, x[rows]) * scale)
    return out.to(x.dtype)


def clamped_swiglu(gate: Tensor, up: Tensor, limit: float, alpha: float) -> Tensor:
    g, u = upcast(gate).clamp(max=limit), upcast(up).clamp(-limit, limit)
    return (g * (alpha * g).sigmoid() * (u + 1)).to(gate.dtype)


def select(linear: ExpertLinear, index: int) -> Linear:
    """One expert's part. On a CPU the weight may be a list of prepacked matrices."""
    weight, size = linear.weight, linear.out_features
    rows = slice(index * linear.stride, index * linear.stride + size)
    if isinstance(weight, QuantizedWeight):
        weight = replace(weight, data=weight.data[rows])
    else:
        weight = weight[rows if isinstance(weight, Tensor) else index]
    return Linear(weight, None if linear.bias is None else linear.bias.narrow(0, index * size, size))
