"""Sampling in plain PyTorch: the definition of every option."""

import random

import numpy as np
import torch
from torch import Tensor

from fusewright.llm.engine.request import INVALID_TOKEN, Logprobs, Request
from fusewright.ops.sample import reference as sampling
from fusewright.ops.top_k import top_k


def sample(logits: Tensor, request: Request, position: int, mask: bytes | None) -> int:
    """The token after `position`, which may hold a draft."""
    params, seed = request.params, None
    if not logits.max() < torch.inf:
        return INVALID_TOKEN
    if params.temperature > 0:
        draw = random.Random(f"{params.seed} {position}").randrange(sampling.NUM_SEEDS)
        seed = torch.tensor(draw, device=logits.device)
    adjusted = _adjust(logits, request, position) if params.adjusts_logits else logits
    if mask is not None:
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(logits), bitorder="little")
        adjusted = adjusted.masked_fill(torch.from_numpy(bits == 0).to(logits.device), -torch.inf)
    return int(sampling.sample(adjusted, seed, params.temperature, params.top_k, params.top_p, params.min_p))


def logprobs(logits: Tensor, token: int, count: int) -> Logprobs:
    normalized = logits.log_softmax(0)
    values, ids = top_k(normalized, count)
    return Logprobs(normalized[token].item(), dict(zip(ids.tolist(), values.tolist(), strict=True)))


def _adjust(logits: Tensor, request: Request, position: int) -> Tensor:
    params, logits = request.params, logits.clone()
    logits[list(params.logit_bias)] += logits.new_tensor(list(params.logit_bias.values()))
    seen = torch.tensor((request.tokens + request.drafts)[: position + 1], device=logits.device)
    penalty = params.repetition_penalty
    logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    counts = seen[request.prompt_length :].bincount(minlength=len(logits))
    return logits - (params.frequency_penalty * counts + params.presence_penalty * (counts > 0))
