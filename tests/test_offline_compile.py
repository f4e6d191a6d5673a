"""Every kernel compiles for every listed GPU, and fits it."""

import json

import pytest
from support import HOPPER_KERNELS, KERNELS, ROOT, python

pytestmark = [pytest.mark.kernels, pytest.mark.slow]


def compile_and_fit(card, *flags):
    done = python(str(ROOT / "tests" / "offline_compiler.py"), card, *flags)
    assert done.returncode == 0, done.stderr[-4000:]
    report = json.loads(done.stdout.splitlines()[-1])
    for kernel in report["kernels"]:
        assert kernel["shared"] <= report["limit"] and kernel["tensor_memory"] <= 512, kernel
    return report


def test_the_largest_tiles_fit_a_b200():
    assert any(kernel["tensor_memory"] for kernel in compile_and_fit("sm_100", "--brief")["kernels"])


@pytest.mark.parametrize("card", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"])
def test_compiles_for(card, pytestconfig):
    exhaustive = pytestconfig.getoption("exhaustive")
    if card in ("sm_80", "sm_100", "sm_120") and not exhaustive:
        pytest.skip("has the tiles of sm_89 or sm_90; needs --exhaustive")
    report = compile_and_fit(card, *["--exhaustive"] * exhaustive)
    unused = {"skinny_gemm_kernel"} if card.startswith("gfx") else set()  # it has NVIDIA's MMA layout
    unused |= set() if card == "sm_90" else HOPPER_KERNELS
    assert {kernel["name"] for kernel in report["kernels"]} == KERNELS - unused
    assert report["compiled_late"] == [], "a new prompt length or batch size compiled again"
    for feature in ("pdl", "early", "before_its_wait"):
        assert any(kernel[feature] for kernel in report["kernels"]) == (card in ("sm_90", "sm_100", "sm_120"))
    for kernel in report["kernels"]:
        assert kernel["waits"] == kernel["pdl"], kernel
        # The decode step may read its weights ahead. An op cannot know what the kernel before it writes.
        assert kernel["before_its_wait"] in ([[]] if kernel["early"] else [[], ["ld"]]), kernel
        assert not kernel["float64"], kernel
    assert report["narrow_loads"] == [], "a decode kernel loads its weights or cache one element at a time"
