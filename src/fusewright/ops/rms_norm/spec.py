import torch.nn.functional as F

from fusewright.ops.rms_norm import rms_norm
from fusewright.runtime.spec import Spec, Workload

SPEC = Spec(
    rms_norm,
    dims=("tokens", "hidden_size"),
    inputs=lambda random, rows, width: (random(rows, width), random(width, mean=1.0, scale=0.3), 1e-6),
    cases=((1, 2), (300, 80), (3, 1536), (5, 8193), (2, 16_385)),
    workloads=(Workload((2048, 1536)), Workload((32_768, 4096)), Workload((32_768, 4096), backward=True)),
    cost=lambda itemsize, rows, width: (itemsize * width * (2 * rows + 1), 0),
    eager=lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps),
    differentiable=True,
    with_backward=5 / 2,
)
