from torch import Tensor

from fusewright.runtime.layout import upcast


def sinkhorn(logits: Tensor, iters: int, eps: float) -> Tensor:
    matrix = upcast(logits).softmax(-1) + eps
    for axis in _axes(iters):
        matrix = matrix / (matrix.sum(axis, keepdim=True) + eps)
    return matrix.to(logits.dtype)


def gradient(grad: Tensor, logits: Tensor, iters: int, eps: float) -> Tensor:
    softmax = upcast(logits).softmax(-1)
    matrix, steps = softmax + eps, []
    for axis in _axes(iters):
        denom = matrix.sum(axis, keepdim=True) + eps
        matrix = matrix / denom
        steps.append((axis, matrix, denom))
    for axis, matrix, denom in reversed(steps):
        grad = (grad - (grad * matrix).sum(axis, keepdim=True)) / denom
    return (softmax * (grad - (grad * softmax).sum(-1, keepdim=True))).to(logits.dtype)


def _axes(iters: int) -> list[int]:
    """The reduction axis of each step after the softmax."""
    return [-2] + [-1, -2] * (iters - 1)
