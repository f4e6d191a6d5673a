"""The rule in chunks, with the names of `chunks.py`, which derives it. Also one step of the recurrence."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.runtime.layout import clamp, upcast_all, without_autocast

CHUNK = 64
NORM_EPS = 1e-6  # is added to the squared length of q and k
MIN_LOG_DECAY = -40.0  # anything that decays more is gone, even in float64


@without_autocast
def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    (batch, tokens, heads, v_dim), dtype = v.shape, v.dtype
    q, k, v, g, beta = upcast_all(q, k, v, g[..., None], beta[..., None])
    q, k = _normalize(q, k, heads)
    size = clamp(tokens, 1, CHUNK)
    padding = -tokens % size if tokens else 1  # a token with no decay and no β changes nothing
    # [chunks, batch, heads, size, channels]
    q, k, v, g, beta = (
        F.pad(x, (0, 0, 0, 0, 0, padding)).unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4).contiguous()
        for x in (q, k, v, g, beta)
    )
    # Each span has its own sum. A difference of two running sums would lose digits after a strong decay.
    decay = _exp(g.expand(*g.shape[:-1], size).tril(-1).cumsum(-2)).tril()
    from_start = _exp(g.cumsum(-2))
    inverse = torch.linalg.solve_triangular(  # T diag(β)
        beta * (k @ k.mT), beta[..., 0].diag_embed(), upper=False, unitriangular=True
    )
    scores, writes = ((q @ k.mT).tril() @ inverse) * decay, inverse * decay[..., -1:, :]

    state = q.new_zeros(batch, heads, k.shape[-1], v_dim) if initial_state is None else initial_state.to(q)
    outputs = []
    for i in range(len(q)):
        residual = v[i] - from_start[i] * (k[i] @ state)
        outputs.append((from_start[i] * (q[i] @ state) + scores[i] @ residual).transpose(1, 2))
        state = state * from_start[i, ..., -1:, :] + k[i].mT @ (writes[i] @ residual)
    return torch.cat(outputs, 1)[:, :tokens].to(dtype), state


def step(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> Tensor:
    """One token of one sequence, all in the dtype of `state`, which is updated in place."""
    q, k = _normalize(q, k, len(v))
    state *= g.exp()[:, None, None]
    update = (v[:, None] - k[:, None] @ state) * beta[:, None, None]
    return (q[:, None] @ state.addcmul_(k[:, :, None], update))[:, 0]


def _normalize(q: Tensor, k: Tensor, v_heads: int) -> tuple[Tensor, Tensor]:
    """Scaled, and with one head for each value head."""
    q, k = (x * (x.square().sum(-1, True) + NORM_EPS).rsqrt() for x in (q, k))
    if (group := v_heads // k.shape[-2]) > 1:
        q, k = q.repeat_interleave(group, -2), k.repeat_interleave(group, -2)
    return q * q.shape[-1] ** -0.5, k


def _exp(log_decay: Tensor) -> Tensor:
    """It gives no denormals, on which a CPU is many times slower."""
    return F.threshold(log_decay, MIN_LOG_DECAY, -math.inf).exp()
