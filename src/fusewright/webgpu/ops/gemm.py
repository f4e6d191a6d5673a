"""The GEMV and GEMM launches, and the choice between them. Nothing here checks its arguments.

With few rows a projection is bound by reading the weights, and `gemv.wgsl` reads them once. With more,
`matmul.wgsl` runs a tiled GEMM. Both take weights in any float dtype, also when split into parts.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.webgpu.core import Core
from fusewright.webgpu.ops.elementwise import pointwise
from fusewright.webgpu.ops.embeddings import look_up, weight_chunk_size
from fusewright.webgpu.ops.rowwise import Norm, apply_norm
from fusewright.webgpu.tensor import Tensor

MAX_GEMV_ROWS = 16
MIN_LOOPED_ROWS = 4096  # of quantised weights; fewer need more workgroups than `gemv_looped.wgsl` makes
ROW_LANES = 2
MAX_DEQUANTIZED_BYTES = 64 * 2**20
MIN_LARGE_TILES = 96  # with fewer tiles of 128, tiles of 64 occupy more of the GPU
GATE_ACTIVATIONS: dict[str | None, str] = {"swiglu": "silu", "geglu": "gelu_tanh"}  # by gated unit


class Projection(NamedTuple):
    weight: Tensor  # [out_features, in_features]
    bias: Tensor | None = None


class GemmOperand(NamedTuple):
    """A batch of matrices within a tensor."""

    tensor: Tensor
    stride: int  # the leading dimension: elements between stored rows
    transposed: bool  # whether it is stored as the transpose of its role in `a @ b`
    batch_stride: int = 0
    offset: int = 0


class Factor(NamedTuple):
    """A matrix of a result's shape, within a tensor."""

    tensor: Tensor
    stride: int
    offset: int


class Epilogue(NamedTuple):
    """What happens to a result between the bias and the store, in this order."""

    activation: str | None = None
    scale: float = 1.0
    softcap: float | None = None
    factor: Factor | None = None  # multiplies it elementwise
    accumulate: bool = False  # add it to the output, in place of overwriting that

    def arguments(self) -> tuple[dict[str, Any], dict[str, float], dict[str, Any]]:
        """A shader's tensors, uniforms and constants."""
        factor, stride, offset = self.factor or (None, 0, 0)
        uniforms = {"scale": float(self.scale), "softcap": float(self.softcap or 1)}
        constants = {"ACTIVATION": self.activation, "ACCUMULATE": self.accumulate}
        return (
            {"factor": factor},
            uniforms | {"factor_stride": stride, "factor_offset": offset},
            constants | {"HAS_SOFTCAP": self.softcap is not None},
        )


PLAIN_STORE = Epilogue()


class _Problem(NamedTuple):
    projections: Sequence[Projection]  # one, or a gate and what it multiplies
    out: Tensor
    n_offset: int  # the first column of `out`, and the first element of a bias


def project(
    self: Core, x: Tensor, projections: Sequence[Projection], *, norm: Norm | None = None,
    activation: str | None = None, residual: Tensor | None = None, op: str = "linear", scale: float = 1.0,
    softcap: float | None = None, factor: Factor | None = None, joined: bool = False,
) -> list[Tensor]:  # fmt: skip
    """`rms_norm(x) @ weight.T + bias` for each projection, and then the `Epilogue`, without checks.

    Args:
        activation: one of `GATE_ACTIVATIONS` makes one result of two projections, and is the whole epilogue.
        residual: a single result is added to it, in place.
        joined: all results are one tensor, in which they lie side by side. There must be no bias.
    """
    *leading, in_features = x.shape
    gated, norm = activation in GATE_ACTIVATIONS, norm and Norm(*norm)
    epilogue = Epilogue(
        GATE_ACTIVATIONS.get(activation, activation), scale, softcap, factor, residual is not None
    )
    groups = [projections] if gated else [[projection] for projection in projections]
    widths = [group[0].weight.shape[0] for group in groups]
    if joined:
        outs = [self.empty((*leading, sum(widths)), op=op)] * len(widths)
        n_offsets = list(accumulate(widths[:-1], initial=0))
    else:
        outs, n_offsets = [residual or self.empty((*leading, n), op=op) for n in widths], [0] * len(widths)
    problems = list(map(_Problem, groups, outs, n_offsets))
    m = max(out.size // max(out.shape[-1], 1) for out in outs)
    is_split = any(weight.parts for weight, _ in projections)
    bindings = 1 + (norm is not None) + (factor is not None) + len(set(outs))
    bindings += sum(1 + (bias is not None) for _, bias in projections)
    use_gemv = m <= MAX_GEMV_ROWS and in_features > 0
    if use_gemv and not is_split and bindings <= self.limits.bindings:
        _gemv(self, x, norm, problems, m, epilogue)
        return outs
    if activation and gated:
        gate, up = project(self, x, projections, norm=norm, op=op)
        return [pointwise(self, activation, gate.shape, gate, up, out=outs[0])]
    if norm is not None and not use_gemv:
        x = apply_norm(self, x, norm)
    for [(weight, bias)], out, n_offset in problems:
        for first_row, part in weight.pieces():
            if use_gemv:
                problem = _Problem([Projection(part, bias)], out, n_offset + first_row)
                _gemv(self, x, norm, [problem], m, epilogue)
            else:
                linear = _dense_linear if part.is_plain else _quantized_linear
                linear(self, x, part, bias, out, m, n_offset + first_row, epilogue)
    return outs


def gemm(
    core: Core, a: GemmOperand, b: GemmOperand, out: Tensor, batch_size: int, m: int, n: int, k: int, *,
    n_offset: int = 0, bias: Tensor | None = None, epilogue: Epilogue = PLAIN_STORE,
) -> None:  # fmt: skip
    """`a @ b + bias` goes through the epilogue into `out`, from column `n_offset` on."""
    tile, thread_tiles, block_k = gemm_config(batch_size, m, n, core.limits.workgroup_bytes)
    reads, uniforms, constants = epilogue.arguments()
    uniforms |= {"m": m, "n": n, "k": k, "n_offset": n_offset, "out_stride": out.shape[-1]}
    for name, x in (("a", a), ("b", b)):
        uniforms[f"{name}_stride"] = x.stride
        uniforms[f"{name}_batch_stride"] = x.batch_stride
        uniforms[f"{name}_offset"] = x.offset
    core.run(
        "matmul",
        batch_size * cdiv(m, tile) * cdiv(n, tile),
        {"a": a.tensor, "b": b.tensor, "bias": bias, **reads},
        {"out": out},
        uniforms,
        flops=2.0 * batch_size * m * n * k,
        TILE=tile,
        THREAD_TILES=thread_tiles,
        BLOCK_K=block_k,
        EVEN_K=k % block_k == 0,
        K_MAJOR=(not a.transposed, b.transposed),
        ALIGNED_A=(a.stride | a.offset | (m if a.transposed else k)) % 4 == 0,
        ALIGNED_B=(b.stride | b.offset | (k if b.transposed else n)) % 4 == 0,
        ALIGNED_OUT=(n | n_offset | out.shape[-1]) % 4 == 0,
        **constants,
    )


def gemm_config(batch_size: int, m: int, n: int, workgroup_bytes: int) -> tuple[int, int, int]:
    """The side of a workgroup's square tile, a thread's 4 × 4 tiles along each side, and `block_k`."""
    if min(m, n) > 64 and batch_size * cdiv(m, 128) * cdiv(n, 128) >= MIN_LARGE_TILES:
        return 128, 2, 32 if workgroup_bytes >= 2**15 else 16
    return 64, 1, 32


def gemv_config(
    m: int, num_chunks: int, chunk: int, out_features: Sequence[int], num_weights: int
) -> tuple[int, int, int]:
    """A workgroup's threads, `block_m` and `block_n`. `out_features` has an entry for each problem."""
    threads = clamp(next_power_of_2(cdiv(num_chunks, 4)), 32 if num_chunks <= 32 else 64, 256)
    if m > 1:
        return threads, min(next_power_of_2(m), 4), 4 // num_weights
    if chunk == 8 or num_weights > 1 or len(out_features) > 1:
        return threads, 1, 2
    return threads, 1, 8 if out_features[0] >= 2**15 else 4  # reuses each load of x for more packed weights


def looped_gemv_config(num_chunks: int, weight_rows: int, num_weights: int) -> tuple[int, int]:
    """A workgroup's threads and `block_n` for `gemv_looped.wgsl`, as measured on an H100.

    Each workgroup loads all of x, so it takes as many rows as still leaves enough workgroups.
    """
    steps = cdiv(num_chunks, 64 if weight_rows >= 2**14 else 128)
    k_threads = cdiv(num_chunks, 16 * steps) * 16
    return ROW_LANES * k_threads, (16 if weight_rows >= 6144 else 8) // num_weights


def _dense_linear(
    core: Core, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, m: int, n_offset: int,
    epilogue: Epilogue,
) -> None:  # fmt: skip
    n, k = weight.shape
    a, b = GemmOperand(x, k, transposed=False), GemmOperand(weight, k, transposed=True)
    gemm(core, a, b, out, 1, m, n, k, n_offset=n_offset, bias=bias, epilogue=epilogue)


def _quantized_linear(
    core: Core, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, m: int, n_offset: int,
    epilogue: Epilogue,
) -> None:  # fmt: skip
    """Dequantise the weight to float32 a chunk of rows at a time, and run a dense GEMM on each."""
    n, k = weight.shape
    chunk_rows = max(min(MAX_DEQUANTIZED_BYTES, core.limits.binding_bytes) // (16 * k), 1) * 4
    for first_row in range(0, n, chunk_rows):
        dequantized = core.empty((min(chunk_rows, n - first_row), k))
        look_up(core, None, weight, dequantized, first_row)
        _dense_linear(core, x, dequantized, bias, out, m, n_offset + first_row, epilogue)


def _gemv(
    core: Core, x: Tensor, norm: Norm | None, problems: Sequence[_Problem], m: int, epilogue: Epilogue
) -> None:
    """A grouped GEMV in one dispatch."""
    k, num_weights = x.shape[-1], len(problems[0].projections)
    weights = [weight for problem in problems for weight, _ in problem.projections]
    chunk, weight_rows = weight_chunk_size(weights), sum(weight.shape[0] for weight in weights)
    out_features = [problem.projections[0].weight.shape[0] for problem in problems]
    is_looped = m == 1 and weight_rows >= MIN_LOOPED_ROWS and not any(weight.is_plain for weight in weights)
    if is_looped:
        (threads, block_n), block_m = looped_gemv_config(cdiv(k, chunk), weight_rows, num_weights), 1
    else:
        threads, block_m, block_n = gemv_config(m, cdiv(k, chunk), chunk, out_features, num_weights)
    norm_weight, eps, norm_offset = norm or Norm(None, 0.0)
    (reads, uniforms, constants), num_blocks = epilogue.arguments(), 0
    reads |= {"x": x, "norm_weight": norm_weight}
    uniforms |= {"m": m, "eps": float(eps)}
    for j, ((projections, out, n_offset), n) in enumerate(zip(problems, out_features, strict=True)):
        for i, (weight, bias) in enumerate(projections):
            reads |= {f"w{j}{i}": weight, f"bias{j}{i}": bias}
        uniforms |= {f"first_block{j}": num_blocks, f"n{j}": n}
        uniforms |= {f"n_offset{j}": n_offset, f"out_stride{j}": out.shape[-1]}
        num_blocks += cdiv(n, block_n)
    core.run(
        "gemv",
        num_blocks * cdiv(m, block_m),
        reads,
        {f"out{j}": problem.out for j, problem in enumerate(problems)},
        uniforms,
        THREADS=threads,
        WIDTH=k,
        CHUNK=chunk,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        NUM_PROBLEMS=len(problems),
        NUM_WEIGHTS=num_weights,
        LOOPED=is_looped,
        ROW_LANES=ROW_LANES,
        NORM_OFFSET=float(norm_offset),
        **constants,
    )
