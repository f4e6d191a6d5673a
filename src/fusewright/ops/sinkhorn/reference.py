from torch import Tensor

from fusewright.runtime.layout import upcast


def sinkhorn(logits: Tensor, iters: int, eps: float) -> Tensor:
    matrix = upcast(logits).softmax(-1) + eps
    for axis in _axes(iters):
        matrix = matrix / (matrix.sum(axis, keepdim=True) + eps)
    return matrix.to(logits.dtype)


def gradient(grad: Tensor, logits: Tensor, iters: int, eps: float) -> Tensor:
    start = upcast(logits).softmax(-1)
    matrix, steps = start + eps, []
    for axis in _axes(iters):
        total = matrix.sum(axis, keepdim=True) + eps
        matrix = matrix / total
        steps.append((axis, matrix, total))
    for axis, matrix, total in reversed(steps):
        grad = (grad - (grad * matrix).sum(axis, keepdim=True)) / total
    return (start * (grad - (grad * start).sum(-1, keepdim=True))).to(logits.dtype)


def _axes(iters: int) -> list[int]:
    """What each step after the softmax sums over."""
    return [-2] + [-1, -2] * (iters - 1)
