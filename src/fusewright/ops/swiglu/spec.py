from fusewright.ops.swiglu import reference, swiglu
from fusewright.runtime.spec import Spec, forward_and_backward

SPEC = Spec(
    swiglu,
    dims=("tokens", "intermediate_size"),
    inputs=lambda random, rows, width: (random(rows, width, scale=3.0), random(rows, width)),
    cases=((1, 1), (5, 77), (3, 2500)),
    workloads=forward_and_backward((16_384, 8960), (512, 8960)),
    cost=lambda itemsize, rows, width: (3 * itemsize * rows * width, 0),
    eager=reference.swiglu,
    differentiable=True,
    with_backward=8 / 3,
)
