"""The two matrix products, and the choice between them.

With few rows the time goes into reading the weights, and `gemv` reads them once. With more, `matmul`
works on tiles. Either takes weights in any float dtype, and in parts.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusewright.runtime.layout import cdiv, clamp, next_power_of_2
from fusewright.webgpu.rows import Rows
from fusewright.webgpu.tensor import Tensor

FEW_ROWS = 16
UNPACKED_BYTES = 64 * 2**20
LARGE_TILES = 96  # the fewest that pay; below that, tiles of 64 fill more of the GPU


class Projection(NamedTuple):
    weight: Tensor  # [outputs, width]
    bias: Tensor | None = None


class Matrices(NamedTuple):
    """How `matmul` finds an operand's elements."""

    tensor: Tensor
    stride: int  # between its stored rows
    transposed: bool  # whether those run along the other dimension than in `a @ b`
    batch_stride: int = 0
    start: int = 0


def _chunk(weights: Sequence[Tensor]) -> int:
    """The columns that a thread reads at once."""
    return 8 if all(weight.is_plain for weight in weights) else 32


def gemv_tile(rows: int, chunks: int, chunk: int, counts: Sequence[int], matrices: int) -> tuple[int, ...]:
    """A workgroup's threads, its rows of x and its rows of each matrix. `counts` has each result's width."""
    threads = clamp(next_power_of_2(cdiv(chunks, 4)), 32 if chunks <= 32 else 64, 256)
    if rows > 1:
        return threads, min(next_power_of_2(rows), 4), 4 // matrices
    if chunk == 8 or matrices > 1 or len(counts) > 1:
        return threads, 1, 2
    return threads, 1, 8 if counts[0] >= 2**15 else 4  # so that each read of x serves more packed weights


def matmul_tile(batch: int, m: int, n: int, workgroup_bytes: int) -> dict[str, Any]:
    if min(m, n) > 64 and batch * cdiv(m, 128) * cdiv(n, 128) >= LARGE_TILES:
        return {"TILE": 128, "SIDE": 2, "DEPTH": 32 if workgroup_bytes >= 2**15 else 16, "THREADS": 256}
    return {"TILE": 64, "SIDE": 1, "DEPTH": 32, "THREADS": 256}


class Linear(Rows):
    def project(
        self, x: Tensor, projections: Sequence[Projection], *, norm: tuple[Tensor, float] | None = None,
        activation: str | None = None, residual: Tensor | None = None, op: str = "linear",
    ) -> list[Tensor]:  # fmt: skip
        """`activation(rms_norm(x) @ weight.T + bias)` for each projection, without checks.

        The activation "swiglu" makes one result of two projections. A result is added to `residual`,
        in place, if that is given.
        """
        *leading, width = x.shape
        jobs = [projections] if activation == "swiglu" else [[projection] for projection in projections]
        outs = [residual or self.empty((*leading, job[0].weight.shape[0]), op=op) for job in jobs]
        rows = max(out.size // max(out.shape[-1], 1) for out in outs)
        whole = not any(weight.parts for weight, _ in projections)
        bindings = 1 + (norm is not None) + len(outs) + sum(1 + (bias is not None) for _, bias in projections)
        few, adds = rows <= FEW_ROWS and width > 0, residual is not None
        if few and whole and bindings <= self.limits.bindings:
            self._gemv(x, norm, jobs, outs, rows, 0, activation, adds)
            return outs
        if activation == "swiglu":
            gate, up = self.project(x, projections, norm=norm, op=op)
            return [self.swiglu(gate, up, out=outs[0])]
        if norm is not None and not few:
            x = self.rms_norm(x, *norm)
        for (weight, bias), out in zip(projections, outs, strict=True):
            for first, part in weight.pieces():
                if few:
                    self._gemv(x, norm, [[Projection(part, bias)]], [out], rows, first, activation, adds)
                elif not part.is_plain:
                    self._unpacked_matmul(x, Projection(part, bias), out, first, activation, adds)
                else:
                    operands = Matrices(x, width, False), Matrices(part, width, True)
                    self._matmul(
                        *operands, out, (1, rows, part.shape[0], width), first, bias, activation, adds
                    )
        return outs

    def look_up(self, ids: Tensor | None, weight: Tensor, out: Tensor, first_row: int = 0) -> None:
        """Rows of a matrix, without checks: those that `ids` names, or else a run that fills `out`."""
        (rows, width), chunk, tokens = weight.shape, _chunk([weight]), math.prod(out.shape[:-1])
        for first, part in weight.pieces():
            numbers = {
                "tokens": tokens,
                "rows": rows,
                "from_row": first,
                "to_row": first + part.shape[0],
                "skipped": first_row,
            }
            groups, constants = cdiv(tokens * cdiv(width, chunk), 64), {"WIDTH": width, "CHUNK": chunk}
            self.run(
                "embedding", groups, {"ids": ids, "w": part}, {"out": out}, numbers, THREADS=64, **constants
            )

    def _unpacked_matmul(
        self, x: Tensor, projection: Projection, out: Tensor, column: int, activation: str | None, adds: bool
    ) -> None:
        """A quantised matrix is written out in float32, a strip at a time."""
        (weight, bias), width = projection, x.shape[-1]
        step = max(min(UNPACKED_BYTES, self.limits.binding_bytes) // (16 * width), 1) * 4
        for first in range(0, weight.shape[0], step):
            self.look_up(
                None, weight, strip := self.empty((min(step, weight.shape[0] - first), width)), first
            )
            operands = (Matrices(x, width, False), Matrices(strip, width, True))
            sizes = (1, x.size // width, *strip.shape)
            self._matmul(*operands, out, sizes, column + first, bias, activation, adds)

    def _gemv(
        self, x: Tensor, norm: tuple[Tensor, float] | None, jobs: Sequence[Sequence[Projection]],
        outs: list[Tensor], rows: int, column: int, activation: str | None, adds: bool,
    ) -> None:  # fmt: skip
        width, chunk = x.shape[-1], _chunk([weight for job in jobs for weight, _ in job])
        counts = [job[0].weight.shape[0] for job in jobs]
        threads, together, outputs = gemv_tile(rows, cdiv(width, chunk), chunk, counts, len(jobs[0]))
        reads: dict[str, Any] = {"x": x, "gains": norm and norm[0]}
        numbers, blocks = {"rows": rows, "column": column, "eps": float(norm[1]) if norm else 0.0}, 0
        for j, job in enumerate(jobs):
            for m, (weight, bias) in enumerate(job):
                reads |= {f"w{j}{m}": weight, f"bias{j}{m}": bias}
            numbers |= {f"start{j}": blocks, f"outputs{j}": counts[j], f"stride{j}": outs[j].shape[-1]}
            blocks += cdiv(counts[j], outputs)
        self.run(
            "gemv",
            blocks * cdiv(rows, together),
            reads,
            {f"out{j}": out for j, out in enumerate(outs)},
            numbers,
            THREADS=threads,
            WIDTH=width,
            CHUNK=chunk,
            ROWS=together,
            OUTPUTS=outputs,
            JOBS=len(jobs),
            MATRICES=len(jobs[0]),
            ACTIVATION=activation,
            ADDS=adds,
        )

    def _matmul(
        self, a: Matrices, b: Matrices, out: Tensor, sizes: tuple[int, ...], column: int = 0,
        bias: Tensor | None = None, activation: str | None = None, adds: bool = False,
    ) -> None:  # fmt: skip
        """`sizes` is (batch, m, n, k). The result fills `out` from `column` on, or `adds` to it."""
        batch, m, n, k = sizes
        tile = matmul_tile(batch, m, n, self.limits.workgroup_bytes)
        numbers = {"m": m, "n": n, "k": k, "column": column, "stride": out.shape[-1]}
        for name, x in (("a", a), ("b", b)):
            numbers |= {f"{name}_stride": x.stride, f"{name}_batch": x.batch_stride, f"{name}_start": x.start}
        runs = (m if a.transposed else k, k if b.transposed else n)
        self.run(
            "matmul",
            batch * cdiv(m, tile["TILE"]) * cdiv(n, tile["TILE"]),
            {"a": a.tensor, "b": b.tensor, "bias": bias},
            {"out": out},
            numbers,
            flops=2.0 * batch * m * n * k,
            RAGGED=k % tile["DEPTH"] != 0,
            ALONG_K=(not a.transposed, b.transposed),
            ALIGNED=tuple((x.stride | x.start | run) % 4 == 0 for x, run in zip((a, b), runs, strict=True)),
            ALIGNED_OUT=(n | column | out.shape[-1]) % 4 == 0,
            ACTIVATION=activation,
            ADDS=adds,
            **tile,
        )
