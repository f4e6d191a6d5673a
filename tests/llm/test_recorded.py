"""The generator gives the tokens and logits that the released commit gave."""

import numpy as np
import pytest
import recordings
from support import GPU

from fusewright.ops.quantized_linear import weight

MARKS = {"reference": (), "triton": pytest.mark.kernels, "webgpu": [pytest.mark.webgpu, pytest.mark.slow]}


@pytest.mark.parametrize("backend", [pytest.param(name, marks=MARKS[name]) for name in recordings.BACKENDS])
@pytest.mark.parametrize("case", recordings.CASES)
def test_as_released(case, backend, monkeypatch):
    monkeypatch.setattr(weight, "_OVERHANGS", [(0.0, 0.0)])  # the release's int4 searched no ranges
    found, recorded = recordings.run(case, backend), np.load(recordings.FILE)
    # Quantising on a GPU rounds a few ties the other way than it did on the CPU that made the recording.
    tolerance = 3e-3 if GPU and backend == "triton" and "/" in case else 3e-5
    np.testing.assert_allclose(
        found.pop("logits"), recorded[f"{case} {backend} logits"], rtol=0, atol=tolerance
    )
    for name, tokens in found.items():
        assert tokens.tolist() == recorded[f"{case} {backend} {name}"].tolist(), name
