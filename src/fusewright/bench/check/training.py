"""Checking the kernels that only `patch` and `AdamW` launch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fusewright.bench.check.ops import CheckResult, poisoned_outputs
from fusewright.optim import AdamW
from fusewright.runtime.backend import requested_backend, uses_kernels
from fusewright.runtime.spec import Random
from fusewright.testing import Comparison, Difference, compare


def check_patch(dtype: torch.dtype, device: torch.device) -> Iterator[CheckResult]:
    """The 16-bit kernels that only a patched model reaches: LoRA's, and the softmax of wide heads."""
    if dtype.itemsize != 2 or not uses_kernels("patch", device, dtype):
        return
    from fusewright.hf.lora import lora_linears
    from fusewright.hf.lora_gemms import Projection, reference
    from fusewright.hf.wide_attention import wide_attention

    def lora(x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        layer = Projection(weight, None, a, b, 2.0)
        return (
            reference(x, layer, None) if requested_backend() == "reference" else lora_linears(x, [layer])[0]
        )

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if requested_backend() == "reference":
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.05)
        return wide_attention(q, k, v, None, 0.05).transpose(1, 2)

    random = Random(dtype, device)
    x, a, b = (t.requires_grad_() for t in (random(70, 144), random.weight(8, 144), random.weight(80, 8)))
    q, k, v = (random(1, 2, 9, 512).requires_grad_() for _ in range(3))
    with poisoned_outputs():
        comparisons = compare(lora, x, random.weight(80, 144), a, b), compare(attend, q, k, v)
    for label, comparison in zip(("patch, LoRA", "patch, wide heads"), comparisons, strict=True):
        yield CheckResult(label, dtype, comparison)


def check_token_statistics(dtype: torch.dtype, device: torch.device) -> Iterator[CheckResult]:
    """The kernel of a frozen head under TRL, which no public op reaches."""
    if requested_backend() != "triton":
        return
    from fusewright.ops.linear_cross_entropy.statistics import token_statistics

    random, target = Random(dtype, device), torch.arange(17, device=device)
    x, weight = random(17, 40), random.weight(150, 40)
    with poisoned_outputs():
        ours = token_statistics(x, weight, target, None, False).log_probs.to(dtype)
    plain, exact = (
        (x.to(each) @ weight.to(each).T).log_softmax(1).diagonal() for each in (dtype, torch.float64)
    )
    difference = Difference.between("log-probabilities", ours, plain, exact)
    yield CheckResult("linear_cross_entropy, statistics", dtype, Comparison((difference,)))


def check_adamw(dtype: torch.dtype, device: torch.device) -> Iterator[CheckResult]:
    """Two steps, of which the first is clipped. The large `lr` makes an error visible in 16 bits."""

    def trained(*initial: Tensor) -> list[Tensor]:
        params = [value.clone() for value in initial]
        state_dtype = torch.promote_types(params[0].dtype, torch.float32)
        optimizer = AdamW(params, lr=0.5, weight_decay=0.1, max_grad_norm=100.0, state_dtype=state_dtype)
        for scale, shift in ((1.0, 1), (0.125, 2)):
            for param, value in zip(params, initial, strict=True):
                param.grad = scale * value.roll(shift)
            optimizer.step()
        return params

    random = Random(dtype, device)
    with poisoned_outputs():
        comparison = compare(trained, random(3), random(77, 5), random(33_001))
    yield CheckResult("adamw", dtype, comparison)
