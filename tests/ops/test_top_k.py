import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, DTYPES, kernels

import fusewright as fw
from fusewright.ops.top_k.reference import argsort_top

SPECIAL = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-3, -1.0]


def by_definition(row, k):
    def order(i):
        return (0, 0, i) if math.isnan(row[i]) else (1, -row[i], i)

    return sorted(range(len(row)), key=order)[:k]


def assert_defined_order(x, k):
    values, indices = fw.top_k(x, k)
    assert indices.tolist() == [by_definition(row, k) for row in x.tolist()]
    torch.testing.assert_close(values, x.gather(-1, indices), rtol=0, atol=0, equal_nan=True)


@given(width=st.sampled_from([5, 128, 129, 700]), share=st.floats(0, 1), dtype=st.sampled_from(DTYPES))
def test_ties_infinities_and_nan(path, width, share, dtype):
    x = torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), (2, width))]
    assert_defined_order(x.to(DEVICE, dtype), round(share * width))


@pytest.mark.kernels
@pytest.mark.parametrize(
    "row",
    [torch.zeros(20_000), torch.arange(20_000.0), -torch.arange(20_000.0), torch.arange(20_000.0) % 7],
    ids=["equal", "rising", "falling", "periodic"],
)
def test_rows_that_defeat_chunk_pruning(row):
    with kernels("chunk_max_kernel", "collect_kernel", "rank_kernel"):
        assert_defined_order(row[None].to(DEVICE), 70)


@pytest.mark.parametrize("levels", [3, 100, 2000, 10**7])  # from all ties to none
@pytest.mark.parametrize("special", [0, 2, 40])
def test_the_cpu_sorts_only_the_candidates(levels, special):
    for k in (1, 5, 50):
        x = torch.randint(levels, (3, 200)).float()
        x[0, torch.randperm(200)[:special]] = torch.tensor(SPECIAL * 5)[:special]
        assert_defined_order(x, k)
        assert torch.equal(torch.func.vmap(lambda row: fw.top_k(row, k)[1])(x), fw.top_k(x, k)[1])  # noqa: B023
    assert special or levels < 100 or argsort_top(x, 5).shape[1] < 20


def test_there_is_no_gradient(path):
    assert not fw.top_k(torch.randn(9, device=DEVICE, requires_grad=True), 2)[0].requires_grad


@pytest.mark.parametrize(
    ("k", "error"), [(-1, ValueError), (6, ValueError), (2.0, TypeError), (True, TypeError)]
)
def test_bad_k(k, error):
    fw.top_k(torch.ones(5), 1), fw.top_k(torch.ones(5), 2)  # equal to the bad ones, and now cached
    with pytest.raises(error, match="top_k: k must"):
        fw.top_k(torch.ones(5), k)


def test_a_row_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="16777216"):
        fw.top_k(torch.ones(1).expand(2**24 + 1), 1)
