import torch

from fusewright.ops.top_k import top_k
from fusewright.runtime.spec import Spec, Workload

SPEC = Spec(
    top_k,
    dims=("rows", "columns", "k"),
    inputs=lambda random, rows, n_cols, k: (random(rows, n_cols), k),
    cases=((3, 7, 7), (3, 128, 9), (3, 129, 9), (2, 1000, 300), (2, 40_001, 50)),
    workloads=(Workload((1, 151_936, 50)), Workload((16, 151_936, 50)), Workload((4096, 64, 8))),
    cost=lambda itemsize, rows, n_cols, k: (rows * (itemsize * n_cols + (itemsize + 8) * k), 0),
    eager=torch.topk,
)
