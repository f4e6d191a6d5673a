import math

import pytest
import torch
from support import DEVICE, GPU, kernels
from transformers.generation import logits_process as warpers

import fusewright as fw

FILTERS = [
    {"temperature": 1.7},
    {"top_k": 3},
    {"top_p": 0.6},
    {"min_p": 0.3},
    {"temperature": 0.7, "top_k": 6, "top_p": 0.8, "min_p": 0.1},
]
WARPERS = {
    "temperature": warpers.TemperatureLogitsWarper,
    "top_k": warpers.TopKLogitsWarper,
    "top_p": warpers.TopPLogitsWarper,
    "min_p": warpers.MinPLogitsWarper,
}


def their_distribution(logits, options):
    scores = logits.double().cpu()[None]
    for name, value in options.items():
        scores = WARPERS[name](value)(None, scores)
    return scores[0].softmax(-1)


def assert_drawn_from(draws, p):
    """A chi-squared test that a correct sampler fails once in 10,000. Rare tokens are pooled by rank."""
    counts = torch.bincount(draws.cpu(), minlength=len(p)).double()
    assert counts[p == 0].sum() == 0, "a filtered token was drawn"
    p, order = p.sort(descending=True)
    pool = ((p.cumsum(0) - p) * min(len(draws) / 10, 200)).long()
    seen, expected = torch.bincount(pool, counts[order]), torch.bincount(pool, p) * len(draws)
    seen, expected = seen[expected > 0], expected[expected > 0]
    statistic = ((seen - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor(max(len(seen) - 1, 1) / 2), statistic / 2) > 1e-4


@pytest.mark.parametrize("options", FILTERS, ids=lambda options: "-".join(options))
def test_draws_follow_the_filters_of_transformers(options, path):
    logits = torch.randn(20).to(DEVICE)
    count = 120 if path == "triton" and not GPU else 200_000
    assert_drawn_from(fw.sample(logits.expand(count, -1), **options), their_distribution(logits, options))


@pytest.mark.parametrize("top_k", [3, 9])
def test_a_mask_that_leaves_fewer_chunks_than_k(top_k, path):
    logits, allowed = torch.full((100,), -math.inf, device=DEVICE), [8, 9, 10, 11, 97]
    logits[allowed] = torch.tensor([1.0, 0.8, 0.2, 0.0, 0.9], device=DEVICE)
    count, options = 60 if path == "triton" and not GPU else 200_000, {"top_k": top_k}
    assert_drawn_from(fw.sample(logits.expand(count, -1), **options), their_distribution(logits, options))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [*FILTERS, {"top_k": 5000}, {"top_k": 50, "top_p": 0.9}], ids=str)
@pytest.mark.parametrize("spread", [0.5, 4.0])
def test_draws_from_a_real_vocabulary(options, spread):
    logits = torch.randn(151_936, device=DEVICE) * spread
    with kernels("sample_kernel"):
        draws = fw.sample(logits.expand(20_000, -1), **options)
    assert_drawn_from(draws, their_distribution(logits, options))


def test_the_statistical_test_can_fail():
    logits = torch.randn(20)
    with pytest.raises(AssertionError):
        assert_drawn_from(fw.sample(logits.expand(120, -1), temperature=3.0), their_distribution(logits, {}))


def drawn(row, count=24, **options):
    return set(fw.sample(torch.tensor(row, device=DEVICE).expand(count, -1), **options).tolist())


def test_top_k_keeps_ties_and_top_p_splits_them(path):
    assert drawn([0.0, -0.1, 0.0, 0.0], top_k=2) == {0, 2, 3}
    assert drawn([0.0] * 4, top_p=0.5) == {0, 1}


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1e-60}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}], ids=str
)
def test_the_tightest_filters_are_greedy(options, path):
    assert drawn([0.5, math.nan, 1.0, 0.9], 6, **options) == {2}


def test_greedy_takes_the_first_argmax(path):
    row = [0.0] * 9000
    row[77] = row[78] = row[8999] = 1.0
    assert drawn(row, 1, temperature=0) == {77}


@pytest.mark.parametrize("options", [{}, {"temperature": 1e300, "top_k": 10**12, "top_p": 0.9}], ids=str)
def test_non_finite_rows_stay_inside_the_vocabulary(options, path):
    assert drawn([-math.inf, math.nan, -5.0, -math.inf], 6, **options) == {2}
    assert drawn([1.0, math.inf, 3e38], 6, **options) == {1}
    assert drawn([math.nan] * 3, 6, **options) | drawn([-math.inf] * 3, 6, **options) <= {0, 1, 2}


def test_the_reference_survives_the_extreme_draws():
    from fusewright.ops.sample.reference import NUM_SEEDS, sample

    logits = torch.tensor([-math.inf, 1.0, 0.0, -math.inf]).expand(2, -1)
    assert sample(logits, torch.tensor([0, NUM_SEEDS - 1]), 1.0, 0, 1.0, 0.0).tolist() == [1, 2]


@pytest.mark.kernels
@pytest.mark.parametrize(("uniform", "expected"), [(0.0, 1), (1.0, 5)])
def test_the_kernel_survives_the_extreme_draws(uniform, expected):
    from probes import multinomial_kernel

    from fusewright.runtime.launch import Launch

    out = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    weights = torch.tensor([0, 0.1, 0, 0.7, 0, 0.2, 0, 0], device=DEVICE)
    Launch(multinomial_kernel, (1,), DEVICE, uniform=uniform)(weights, out)
    assert out.item() == expected


def test_draws_follow_the_seed(path):
    logits = torch.randn(6, 50, device=DEVICE)
    draws = [fw.sample(logits, generator=torch.Generator(DEVICE).manual_seed(seed)) for seed in (1, 1, 2)]
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-1, math.nan, math.inf, "hot", None)],
        *[("top_k", value) for value in (-1, 1.5)],
        *[("top_p", value) for value in (-0.1, 1.1)],
        ("min_p", 2),
        ("generator", 7),
    ],
)
def test_bad_options_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"sample: {name} must"):
        fw.sample(torch.ones(3), **{name: value})
