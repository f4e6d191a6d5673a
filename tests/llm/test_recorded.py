"""The generator gives the tokens and logits that the released commit gave."""

import numpy as np
import pytest
import recordings

MARKS = {"reference": (), "triton": pytest.mark.kernels, "webgpu": pytest.mark.webgpu}


@pytest.mark.parametrize("backend", [pytest.param(name, marks=MARKS[name]) for name in recordings.BACKENDS])
@pytest.mark.parametrize("case", recordings.CASES)
def test_as_released(case, backend):
    found, recorded = recordings.run(case, backend), np.load(recordings.FILE)
    np.testing.assert_allclose(found.pop("logits"), recorded[f"{case} {backend} logits"], rtol=0, atol=3e-5)
    for name, tokens in found.items():
        assert tokens.tolist() == recorded[f"{case} {backend} {name}"].tolist(), name
