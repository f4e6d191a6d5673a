"""Every op in `auto` against eager PyTorch at untuned sizes, to find performance cliffs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import torch

from fusewright.bench.ops import part_of, time_op
from fusewright.bench.results import Job, Result
from fusewright.ops import specs
from fusewright.runtime.spec import Shape, Spec, Workload

NAME = "sweep"
TOKEN_COUNTS, CPU_TOKEN_COUNTS = (1, 8, 19, 333, 5003), (3,)
SIZE_OFFSETS = (0, 8, 1)  # added to a multiple of 8, so that 16 divides exactly one of the three

_TOKEN_DIMS = {"rows", "tokens", "points", "matrices", "seq_len", "q_len", "kv_len"}
_FEATURE_DIMS = {"hidden_size", "intermediate_size", "vocab_size", "q_size", "kv_size"}
_FEATURE_DIMS |= {"in_features", "out_features", "columns", "frequencies"}


def jobs(dtype: torch.dtype, device: torch.device, baselines: bool) -> list[Job]:
    return [
        Job(
            f"sweep {spec.label(shape)}",
            partial(_time, spec, shape, dtype, device, baselines),
            part=part_of(spec.name),
        )
        for spec in specs().values()
        for shape in shapes(spec, on_gpu=device.type == "cuda")
    ]


def shapes(spec: Spec, *, on_gpu: bool) -> list[Shape]:
    """Variants of the spec's first workload: each token count, with feature sizes of each alignment."""

    def size(dim: str, tuned: int, count: int, offset: int) -> int:
        if dim in _TOKEN_DIMS:
            return count + (dim == "kv_len" and (offset == 1 or count == 1))  # one key has no gradient
        if dim in _FEATURE_DIMS and tuned >= 16:
            return max(tuned * 5 // (6 if on_gpu else 600), 56) // 8 * 8 + offset
        return 1 if dim == "batch" else tuned

    tuned = list(zip(spec.dims, spec.workloads[0].shape, strict=True))
    variants = product(TOKEN_COUNTS if on_gpu else CPU_TOKEN_COUNTS, SIZE_OFFSETS)
    return list(dict.fromkeys(tuple(size(*pair, *variant) for pair in tuned) for variant in variants))


def summarize(results: Sequence[Result]) -> list[Result]:
    """Replaces the sweep's hundreds of timings by each op's worst, which counts them all."""
    kept: list[Result] = []
    by_op: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        is_single = result.name == NAME and not result.counts
        (by_op[result.case.partition(" ")[0]] if is_single else kept).append(result)
    for timings in by_op.values():
        counts = {"timings": len(timings), "behind": sum(result.is_behind for result in timings)}
        kept.append(replace(min(timings, key=lambda result: result.speedup or 0), counts=counts))
    return kept


def _time(
    spec: Spec, shape: Shape, dtype: torch.dtype, device: torch.device, baselines: bool
) -> Iterator[Result]:
    for backward in (False, True) if spec.differentiable else (False,):
        workload = Workload(shape, dtype=spec.workloads[0].dtype, backward=backward, forced=False)
        # Exclude waking autograd's thread: it is noisy, and a model pays for it only once.
        with torch.autograd.set_multithreading_enabled(False):
            results = time_op(spec, workload, dtype, device, baselines, eager_only=True)
        for result in results:
            if result.unit == "µs":
                yield replace(result, name=NAME, case=f"{spec.name} {result.case}")
