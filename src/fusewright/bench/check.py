"""Checks every kernel against float64 on this machine."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fusewright.ops import specs
from fusewright.optim import AdamW
from fusewright.runtime import compat
from fusewright.runtime.backend import requested_backend, uses_kernels
from fusewright.runtime.spec import Random, Shape, Spec
from fusewright.runtime.target import target_of
from fusewright.testing import Comparison, Difference, compare


@dataclass(frozen=True)
class CheckResult:
    label: str
    dtype: torch.dtype
    comparison: Comparison


@contextlib.contextmanager
def poisoned_outputs() -> Iterator[None]:
    """Fill fresh tensors with NaN, so that an element no kernel wrote cannot pass by luck."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    compat.set_deterministic(True, warn_only=True)
    try:
        yield
    finally:
        compat.set_deterministic(enabled, warn_only=warn_only)


def check_op(spec: Spec, shape: Shape, dtype: torch.dtype, device: torch.device) -> Iterator[CheckResult]:
    args = spec.inputs(Random(dtype, device), *shape)
    spec.leaves(args)
    with poisoned_outputs():
        comparison = compare(spec.op, *args, **spec.options)
    yield CheckResult(spec.label(shape), dtype, comparison)


def check_varlen(dtype: torch.dtype, device: torch.device) -> Iterator[CheckResult]:
    spec, cu_seqlens = specs()["attention"], torch.tensor([0, 3, 3, 70, 150], device=device)
    varlen = replace(spec, options={**spec.options, "cu_seqlens": cu_seqlens})
    for verdict in check_op(varlen, (1, 2, 1, 150, 150, 32), dtype, device):
        yield replace(verdict, label="attention, packed")


def check_many_tokens(dtype: torch.dtype, device: torch.device) -> Iterator[CheckResult]:
    """Enough for `ffn`'s split products in float32, and for its warp-specialised kernel in 16 bits."""
    return check_op(specs()["ffn"], (40_001 if device.type == "cuda" else 70, 72, 72), dtype, device)


def check_after_cublas(dtype: torch.dtype, device: torch.device) -> Iterator[CheckResult]:
    """`linear_gelu`'s training path in `auto`, cuBLAS and then our kernel, which `triton` never takes."""
    if requested_backend() != "triton":
        return
    from fusewright.ops.linear_gelu.kernels import plan_after_cublas

    spec = specs()["linear_gelu"]
    x, weight, bias = args = spec.inputs(Random(dtype, device), 17, 100, 150)
    with poisoned_outputs():
        ours = plan_after_cublas(x, weight, "gelu")(x, weight, bias)[0]
    exact = spec.eager(*[arg.double() for arg in args])
    difference = Difference.between("output 0", ours, spec.eager(*args), exact)
    yield CheckResult("linear_gelu, after cuBLAS", dtype, Comparison((difference,)))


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


def check_single_pass(dtype: torch.dtype, device: torch.device) -> Iterator[CheckResult]:
    """The kernels that `mhc_pre` has for large bfloat16 streams on Hopper."""
    is_hopper = target_of(device).name == "sm_90"
    if dtype == torch.bfloat16 and (is_hopper or device.type == "cpu"):
        yield from check_op(specs()["mhc_pre"], (8195, 4, 4096) if is_hopper else (3, 4, 1024), dtype, device)


def check_reordering(dtype: torch.dtype, device: torch.device) -> Iterator[CheckResult]:
    """The kernels that reorder a quantised matrix's input: for act-order GPTQ, and for the skinny GEMM."""
    if requested_backend() != "triton":
        return
    from fusewright.llm.backends.cuda.gather import gather
    from fusewright.ops.common.projection import Fusion
    from fusewright.ops.quantized_linear import ordered_norm

    x, order = Random(dtype, device)(3, 100), torch.arange(100, dtype=torch.int32, device=device) * 7 % 100
    gather(x, None, order, ours := torch.full_like(x, torch.nan), use_pdl=False)
    difference = Difference.between("output 0", ours, x[:, order], x[:, order].double())
    yield CheckResult("quantized_linear, act-order", dtype, Comparison((difference,)))

    random = Random(dtype, device)
    x, weight = random(8, 384), random(384)
    ordered_norm.launcher(x, Fusion(1e-6, 0.0), False)(x, weight, ours := torch.full_like(x, torch.nan))
    rows = ours.view(3, 4, 8, 4, 8).permute(2, 0, 3, 1, 4).reshape(x.shape)
    plain, exact = (
        torch.rms_norm(x.to(each), [384], weight.to(each), 1e-6) for each in (dtype, torch.float64)
    )
    difference = Difference.between("output 0", rows, plain, exact)
    yield CheckResult("quantized_linear, ordered norm", dtype, Comparison((difference,)))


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


# Checks of kernels that no spec's cases reach, keyed by their command-line NAME.
EXTRA_CHECKS = {
    "attention": check_varlen,
    "ffn": check_many_tokens,
    "linear_gelu": check_after_cublas,
    "linear_cross_entropy": check_token_statistics,
    "mhc_pre": check_single_pass,
    "patch": check_patch,
    "quantized_linear": check_reordering,
    "adamw": check_adamw,
    "speculation": check_speculation,
}
