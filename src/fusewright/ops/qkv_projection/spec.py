from torch import Tensor

from fusewright.ops.qkv_projection import qkv_projection, reference
from fusewright.runtime.spec import Random, Spec, Workload


def inputs(random: Random, rows: int, hidden_size: int, q_size: int, kv_size: int) -> tuple[Tensor, ...]:
    sizes = (q_size, kv_size, kv_size)
    return (
        random(rows, hidden_size),
        *[random.weight(n, hidden_size) for n in sizes],
        *[random(n) for n in sizes],
    )


def cost(itemsize: int, rows: int, hidden_size: int, q_size: int, kv_size: int) -> tuple[int, int]:
    out_features = q_size + 2 * kv_size
    return itemsize * (
        rows * hidden_size + out_features * (hidden_size + 1 + rows)
    ), 2 * rows * hidden_size * out_features


SPEC = Spec(
    qkv_projection,
    dims=("tokens", "hidden_size", "q_size", "kv_size"),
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
        Workload((1, 1536, 1536, 256)),
        Workload((8, 1536, 1536, 256)),
    ),
    cost=cost,
    eager=reference.qkv_projection,
    differentiable=True,
)
