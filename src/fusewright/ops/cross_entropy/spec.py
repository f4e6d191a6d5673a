import torch.nn.functional as F

from fusewright.ops.cross_entropy import cross_entropy
from fusewright.runtime.spec import Spec, Workload

LARGE = (8192, 151_936)

SPEC = Spec(
    cross_entropy,
    dims=("tokens", "vocab_size"),
    inputs=lambda random, num_tokens, num_classes: (
        random(num_tokens, num_classes, scale=3.0),
        random.labels(num_tokens, num_classes),
    ),
    cases=((1, 1), (300, 10), (7, 333), (3, 9000)),
    workloads=(
        Workload(LARGE),
        Workload(LARGE, backward=True),
    ),
    cost=lambda itemsize, num_tokens, num_classes: (itemsize * num_tokens * num_classes, 0),
    eager=lambda logits, target: F.cross_entropy(logits.float(), target),
    differentiable=True,
)
