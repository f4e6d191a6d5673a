"""The GEMV and GEMM launches, and the choice between them. Nothing here checks its arguments.

With few rows a projection is bound by reading the weights, and `gemv.wgsl` reads them once. With more,
`matmul.wgsl` runs a tiled GEMM. Both take float or quantised weights, also when split into parts.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.webgpu.core import Core
from fusewright.webgpu.ops.elementwise import pointwise
from fusewright.webgpu.ops.embeddings import weight_chunk_size
from fusewright.webgpu.ops.rowwise import Norm, apply_norm
from fusewright.webgpu.tensor import Tensor

MAX_GEMV_ROWS = 16
MIN_STAGED_ROWS = 4096  # of quantised weights; fewer need more workgroups than `gemv_staged.wgsl` makes
CODEBOOK_BYTES = 64  # of workgroup memory, for a quantised weight's levels
MIN_LARGE_TILES = 96  # with fewer tiles of 128, tiles of 64 occupy more of the GPU
SPLIT_K_TILES = 256  # of 128: a GEMM's K is split until there are about this many
MIN_SPLIT_K = 256  # the shortest run of K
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
    """Return `x @ weight.T + bias` for each projection, after any RMS norm. Low level: nothing is checked.

    Each result then goes through the `Epilogue`.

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
                _linear(self, x, Projection(part, bias), out, m, n_offset + first_row, epilogue)
    return outs


def gemm(
    core: Core, a: GemmOperand, b: GemmOperand, out: Tensor, batch_size: int, m: int, n: int, k: int, *,
    n_offset: int = 0, bias: Tensor | None = None, epilogue: Epilogue = PLAIN_STORE,
) -> None:  # fmt: skip
    """`a @ b + bias` goes through the epilogue into `out`, from column `n_offset` on."""
    tile_bytes = core.limits.workgroup_bytes - (0 if b.tensor.is_plain else CODEBOOK_BYTES)
    tile, thread_tiles, block_k = gemm_config(batch_size, m, n, tile_bytes)
    reads, uniforms, constants = _store_arguments(out, m, n, n_offset, bias, epilogue)
    uniforms["k"] = k
    for name, x in (("a", a), ("b", b)):
        uniforms[f"{name}_stride"] = x.stride
        uniforms[f"{name}_batch_stride"] = x.batch_stride
        uniforms[f"{name}_offset"] = x.offset
    core.run(
        "matmul",
        batch_size * cdiv(m, tile) * cdiv(n, tile),
        {"a": a.tensor, "b": b.tensor, **reads},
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
        **constants,
    )


def gemm_config(batch_size: int, m: int, n: int, workgroup_bytes: int) -> tuple[int, int, int]:
    """The side of a workgroup's square tile, a thread's 4 × 4 tiles along each side, and `block_k`."""
    is_large = min(m, n) > 64 and batch_size * cdiv(m, 128) * cdiv(n, 128) >= MIN_LARGE_TILES
    tile = 128 if is_large and workgroup_bytes >= 2**14 else 64
    return tile, tile // 64, 32 if workgroup_bytes >= 2 * tile * 32 * 4 else 16


def gemv_config(
    m: int, num_chunks: int, chunk: int, out_features: Sequence[int], num_weights: int
) -> dict[str, int]:
    """The tiling of `gemv_unrolled.wgsl`. `out_features` has an entry for each problem."""
    threads = clamp(next_power_of_2(cdiv(num_chunks, 4)), 32 if num_chunks <= 32 else 64, 256)
    if m > 1:
        block_n = 4 // num_weights
    elif chunk == 8 or num_weights > 1 or len(out_features) > 1:
        block_n = 2
    else:
        block_n = 8 if out_features[0] >= 2**15 else 4  # reuses each load of x for more packed weights
    return {"THREADS": threads, "BLOCK_M": min(next_power_of_2(m), 4), "BLOCK_N": block_n}


def staged_gemv_config(
    num_chunks: int, weight_rows: int, num_weights: int, workgroup_bytes: int
) -> dict[str, int]:
    """The tiling of `gemv_staged.wgsl`, as measured on an H100.

    Each workgroup stages all of x, so it takes as many rows as still leaves about 256 workgroups.
    """
    if weight_rows <= 8192:
        k_threads, thread_rows = 32, clamp(cdiv(weight_rows, 2048), 2, 4)
    else:
        k_threads, thread_rows = 16, 4 if weight_rows >= 24576 else 2
    return {
        "THREADS": 256,
        "BLOCK_M": 1,
        "BLOCK_N": 256 // k_threads * cdiv(thread_rows, num_weights),
        "K_THREADS": k_threads,
        "TILE": clamp(next_power_of_2(num_chunks), 32, 128 if workgroup_bytes >= 2**15 else 32),
    }


def split_k_config(m: int, n: int, k: int) -> int:
    """Into how many equal runs of whole blocks to split K, when a result has too few tiles to fill a GPU."""
    tile = 128 if m > 64 else 64
    wanted = SPLIT_K_TILES * (128 // tile) // max(cdiv(m, tile) * cdiv(n, tile), 1)
    return max((s for s in range(2, min(wanted, k // MIN_SPLIT_K) + 1) if k % (32 * s) == 0), default=1)


def _linear(
    core: Core, x: Tensor, projection: Projection, out: Tensor, m: int, n_offset: int, epilogue: Epilogue
) -> None:
    """A GEMM. Splits of K run as a batch, and a second dispatch adds them."""
    weight, bias = projection
    n, k = weight.shape
    splits = split_k_config(m, n, k)
    a, b = GemmOperand(x, k, False, k // splits), GemmOperand(weight, k, True, k // splits)
    if splits == 1:
        gemm(core, a, b, out, 1, m, n, k, n_offset=n_offset, bias=bias, epilogue=epilogue)
        return
    partials = core.empty((splits, m, n))
    gemm(core, a, b, partials, splits, m, n, k // splits)
    reads, uniforms, constants = _store_arguments(out, m, n, n_offset, bias, epilogue)
    reads, uniforms = reads | {"partials": partials}, uniforms | {"splits": splits}
    core.run("reduce_split_k", cdiv(m * cdiv(n, 4), 256), reads, {"out": out}, uniforms, **constants)


def _store_arguments(
    out: Tensor, m: int, n: int, n_offset: int, bias: Tensor | None, epilogue: Epilogue
) -> tuple[dict[str, Any], dict[str, float], dict[str, Any]]:
    """The inputs, uniforms and constants of `shaders/common/gemm_store.wgsl`."""
    reads, uniforms, constants = epilogue.arguments()
    return (
        reads | {"bias": bias},
        uniforms | {"m": m, "n": n, "n_offset": n_offset, "out_stride": out.shape[-1]},
        constants | {"ALIGNED_OUT": (n | n_offset | out.shape[-1]) % 4 == 0},
    )


def _gemv(
    core: Core, x: Tensor, norm: Norm | None, problems: Sequence[_Problem], m: int, epilogue: Epilogue
) -> None:
    """A grouped GEMV in one dispatch."""
    k, num_weights = x.shape[-1], len(problems[0].projections)
    weights = [weight for problem in problems for weight, _ in problem.projections]
    chunk, weight_rows = weight_chunk_size(weights), sum(weight.shape[0] for weight in weights)
    out_features = [problem.projections[0].weight.shape[0] for problem in problems]
    is_staged = m == 1 and weight_rows >= MIN_STAGED_ROWS and not any(weight.is_plain for weight in weights)
    if is_staged:
        tiling = staged_gemv_config(cdiv(k, chunk), weight_rows, num_weights, core.limits.workgroup_bytes)
    else:
        tiling = gemv_config(m, cdiv(k, chunk), chunk, out_features, num_weights)
    norm_weight, eps, norm_offset = norm or Norm(None, 0.0)
    (reads, uniforms, constants), num_blocks = epilogue.arguments(), 0
    reads |= {"x": x, "norm_weight": norm_weight}
    uniforms |= {"m": m, "eps": float(eps)}
    for j, ((projections, out, n_offset), n) in enumerate(zip(problems, out_features, strict=True)):
        for i, (weight, bias) in enumerate(projections):
            reads |= {f"w{j}{i}": weight, f"bias{j}{i}": bias}
        uniforms |= {f"first_block{j}": num_blocks, f"n{j}": n}
        uniforms |= {f"n_offset{j}": n_offset, f"out_stride{j}": out.shape[-1]}
        num_blocks += cdiv(n, tiling["BLOCK_N"])
    core.run(
        "gemv",
        num_blocks * cdiv(m, tiling["BLOCK_M"]),
        reads,
        {f"out{j}": problem.out for j, problem in enumerate(problems)},
        uniforms,
        WIDTH=k,
        CHUNK=chunk,
        NUM_PROBLEMS=len(problems),
        NUM_WEIGHTS=num_weights,
        STAGED=is_staged,
        NORM_OFFSET=float(norm_offset),
        **tiling,
        **constants,
    )
