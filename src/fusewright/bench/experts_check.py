"""Checking a mixture of experts that nearly fills the GPU, and measuring how its router spreads a batch.

There is no room for a wider copy, so the kernels are compared with the PyTorch path on the very same weights.
"""

from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from fusewright.bench.calls import TIE, Call
from fusewright.bench.results import Mismatch
from fusewright.llm import LLM
from fusewright.llm.backends.reference import projections
from fusewright.ops.moe.reference import route
from fusewright.runtime.backend import backend

# Of the median log-probability, as rounding tips near ties in the router and so makes outliers. At the real
# depths bfloat16 costs 0.01 to 0.03, and leaving out the experts 0.1 or more.
MAX_ERROR = 0.07


class Replay(NamedTuple):
    """The PyTorch path's pass over a batch of answers."""

    logprobs: Tensor  # [rows, new tokens]
    experts: Tensor  # [layers, rows, decode steps, top_k]

    @property
    def spread(self) -> float:
        """The mean number of different experts that a layer runs in a step."""
        ids = self.experts.transpose(1, 2).flatten(2).sort().values
        return 1 + ids.diff().count_nonzero(2).float().mean().item()


def uniform_spread(num_experts: int, top_k: int, rows: int) -> float:
    return num_experts * (1 - (1 - top_k / num_experts) ** rows)


def check(label: str, llm: LLM, call: Call) -> Replay:
    """Decoding a batch, decoding one row, and prefill. It returns the replay of the batch."""
    prompts, new = [*call.prompts, call.prompts[0][::-1]], call.new_tokens[0]
    done = llm.generate_batch(prompts[:-1], max_new_tokens=new, logprobs=1)
    done.append(llm.generate(prompts[-1], max_new_tokens=new, logprobs=1))
    answers = [completion.token_ids for completion in done]
    decoded, prefilled = torch.tensor([c.logprobs for c in done]), _score(llm, prompts, answers)
    expected, experts = replay(llm, prompts, answers)
    errors = {
        "decoding a batch": (decoded - expected)[:-1],
        "decoding one row": (decoded - expected)[-1],
        "prefill": prefilled - expected,
    }
    for part, differences in errors.items():
        if not (error := differences.abs().median()) < MAX_ERROR:
            raise Mismatch(f"{label} is wrong: in {part}, the median log-probability is off by {error:.2g}")
    return Replay(expected[:-1], experts[:, :-1])


def has_our_weights(theirs: Replay, ours: Replay) -> bool:
    """Whether another engine's greedy tokens are about as likely to our model as its own."""
    return bool(ours.logprobs.mean() - theirs.logprobs.mean() < TIE)


def replay(llm: LLM, prompts: list[list[int]], answers: list[list[int]]) -> Replay:
    """The prompts have one length, as have the answers, and every layer has experts."""
    chosen = []

    def record(*arguments: Any) -> tuple[Tensor, Tensor]:
        ids, weights = route(*arguments)
        chosen.append(ids.cpu())
        return ids, weights

    with backend("reference"), mock.patch.object(projections, "route", record):
        logprobs = _score(llm, prompts, answers)
    layers = llm.config.layers
    experts = torch.stack([torch.cat(chosen[layer::layers]) for layer in range(layers)])
    return Replay(logprobs, experts.unflatten(1, (len(prompts), -1))[:, :, len(prompts[0]) :])


def _score(llm: LLM, prompts: list[list[int]], answers: list[list[int]]) -> Tensor:
    scores = llm.score([prompt + answer for prompt, answer in zip(prompts, answers, strict=True)])
    return torch.tensor(scores)[:, -len(answers[0]) :]
