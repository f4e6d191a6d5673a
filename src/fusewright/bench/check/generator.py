"""Checking the generator's kernels on tiny models, against transformers in float64."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusewright.bench.check.ops import CheckResult, poisoned_outputs
from fusewright.testing import Comparison, Difference


def check_decode(
    name: str, settings: dict[str, Any], dtype: torch.dtype, target: torch.device | str
) -> Iterator[CheckResult]:
    """Prefill, decode and batched generation, against transformers in float64."""
    from fusewright.bench.shapes import random_model
    from fusewright.llm import load

    device = target if isinstance(target, torch.device) else torch.device("cpu")
    model = random_model(settings, dtype, device)
    transformers_logits, llm = _transformers_logits(model), load(model, device=target, dtype=dtype)
    ids = torch.randint(settings["vocab_size"], (70,), generator=torch.Generator().manual_seed(0)).tolist()
    # Two rows go on for a second step. The first step has over 16, which take other kernels.
    prompts = [ids[:1], ids[:7], *[[token] for token in ids[1:16]]]
    lengths: Any = [{"max_new_tokens": 2 if row < 2 else 1} for row in range(len(prompts))]
    with poisoned_outputs():
        ours = llm.logits(ids, prefill=68).to(dtype)
        completions = llm.generate_batch(prompts, per_prompt=lengths)
    logits = Difference.between("logits", ours, *transformers_logits(ids))
    logit_gap = 0.0
    for prompt, completion in zip(prompts, completions, strict=True):
        _, exact = transformers_logits(prompt + completion.token_ids[:-1])
        scores = exact[len(prompt) - 1 :]
        chosen = scores.gather(1, torch.tensor(completion.token_ids)[:, None])[:, 0]
        logit_gap = max(logit_gap, float((scores.amax(1) - chosen).max()))
    batch = Difference("greedy tokens of a batch, below the best logit", logit_gap, logits.allowed)
    yield CheckResult(f"decode {name}", dtype, Comparison((logits, batch)))


def check_speculation(dtype: torch.dtype, device: torch.device) -> Iterator[CheckResult]:
    """A bias makes the answer a loop, which lookup drafts. The log-probabilities are still the model's."""
    from fusewright.bench.mtp_head import add_mtp_head
    from fusewright.bench.shapes import TINY, random_model
    from fusewright.llm import load

    prompt, answer = [9, 8, 7, 1, 1, 1], [1] * 19
    for name in ("tiny-qwen3.5", "tiny-lfm2"):
        model = random_model(TINY[name], dtype, device)
        plain, exact = (each[len(prompt) - 1 :] for each in _transformers_logits(model)(prompt + answer[:-1]))
        llm = load(
            add_mtp_head(model) if "qwen" in name else model, device=device, dtype=dtype, speculate="auto"
        )
        runner: Any = llm._frontend.engine().loop.runner
        runner.step_cost = lambda rows, drafts: 1.0  # or so small a model would draft nothing
        with poisoned_outputs():
            done = llm.generate(prompt, max_new_tokens=len(answer), logit_bias={1: 100}, logprobs=0)
        error = (torch.tensor(done.logprobs) - exact.log_softmax(1)[:, 1]).abs().max()
        allowed = Difference.between("logits", plain, plain, exact).allowed
        logprobs = Difference("log-probabilities", float(error), allowed)
        unverified = Difference("steps beyond the expected", max(done.steps - 4, 0), 0)
        yield CheckResult(f"speculation {name}", dtype, Comparison((logprobs, unverified)))


def _transformers_logits(model: Any) -> Callable[[list[int]], tuple[Tensor, Tensor]]:
    """In the model's dtype, and in float64."""
    models = model, copy.deepcopy(model).double()

    @torch.no_grad()
    def logits(ids: list[int]) -> tuple[Tensor, Tensor]:
        plain, exact = (each(torch.tensor([ids], device=model.device)).logits[0].cpu() for each in models)
        return plain, exact

    return logits
