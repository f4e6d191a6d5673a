from torch import Tensor

from fusewright.ops.qkv_projection import qkv_projection, reference
from fusewright.runtime.spec import Random, Spec, Workload


def inputs(random: Random, rows: int, width: int, q: int, kv: int) -> tuple[Tensor, ...]:
    sizes = (q, kv, kv)
    return random(rows, width), *[random.weight(n, width) for n in sizes], *[random(n) for n in sizes]


def cost(size: int, rows: int, width: int, q: int, kv: int) -> tuple[int, int]:
    outputs = q + 2 * kv
    return size * (rows * width + outputs * (width + 1 + rows)), 2 * rows * width * outputs


SPEC = Spec(
    qkv_projection,
    dims=("rows", "width", "q", "kv"),
    inputs=inputs,
    cases=(
        (1, 600, 70, 21),
        (2, 600, 70, 21),
        (16, 600, 70, 21),
        (3, 2100, 40, 8),
        (3, 40, 500, 21),
        (17, 100, 150, 21),
        (131, 100, 150, 21),
    ),
    workloads=(
        Workload((1, 1536, 1536, 256), targets={"loop": 1.5, "device": 1.0}),
        Workload((8, 1536, 1536, 256)),
    ),
    cost=cost,
    eager=reference.qkv_projection,
    differentiable=True,
)
