"""FlashAttention-2: the forward pass, and separate backward passes for dq and for dk and dv.

The public `record` holds the softmax statistics, which the shaders call `stats`: for each query its row max,
the log of its row sum, and the start and end of its key range.
"""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusewright.ops.attention.checks import MAX_HEAD_DIM, check_options
from fusewright.ops.attention.reference import Options
from fusewright.ops.dropout_add.reference import threshold_and_scale
from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv
from fusewright.webgpu.core import Core, Tensors
from fusewright.webgpu.tensor import FLOATS, Tensor, contiguous_strides

TILE = 64  # queries, and keys
MAX_SEQLEN = 2**24  # the statistics hold key positions in float32


class HeadsView(NamedTuple):
    """A strided `[batch_size, num_heads, seqlen, head_dim]` view of a tensor."""

    tensor: Tensor
    shape: tuple[int, ...]
    strides: Sequence[int]  # of the first three dimensions
    offset: int = 0

    @staticmethod
    def of(x: Tensor) -> "HeadsView":
        return HeadsView(x, x.shape, contiguous_strides(x.shape)[:3])


class AttentionParams(NamedTuple):
    """Everything besides q and k that determines the attention probabilities."""

    options: Options
    mask: Tensor | None = None
    cu_seqlens: Tensor | None = None
    causal_offset: int | None = None
    seed: int = 0


def attention(
    self: Core, q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, window: int | None = None,
    mask: Tensor | None = None, scale: float | None = None, softcap: float | None = None,
    dropout_p: float = 0.0, cu_seqlens: Tensor | None = None, causal_offset: int | None = None,
    seed: int | None = None, with_record: bool = False,
) -> Any:  # fmt: skip
    """Return the attention of `[batch, num_heads, seqlen, head_dim]` tensors, as `fusewright.attention` does.

    Args:
        causal_offset: the first query's position among the keys. By default the last ones line up.
        seed: seeds dropout. `attention_backward` needs the same one.
        with_record: return `(out, record)`. The record holds the softmax statistics, which spare
            `attention_backward` a forward pass.
    """
    seed = dropout_seed(seed, dropout_p)
    params = _check_attention(
        self, "attention", q, k, v, causal, window, mask, scale, softcap, dropout_p, cu_seqlens,
        causal_offset, seed,
    )  # fmt: skip
    out = self.empty(q.shape, op="attention")
    record = self.empty((*q.shape[:3], 4)) if with_record else None
    attend(self, *map(HeadsView.of, (q, k, v, out)), pattern=params, record=record)
    return (out, record) if with_record else out


def attention_backward(
    self: Core, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False,
    window: int | None = None, mask: Tensor | None = None, scale: float | None = None,
    softcap: float | None = None, dropout_p: float = 0.0, cu_seqlens: Tensor | None = None,
    causal_offset: int | None = None, seed: int | None = None, out: Tensor | None = None,
    record: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Return the gradients of `attention` for `q`, `k` and `v`.

    Without both `out` and `record`, the forward pass runs again.
    """
    op = "attention_backward"
    params = _check_attention(
        self, op, q, k, v, causal, window, mask, scale, softcap, dropout_p, cu_seqlens, causal_offset, seed
    )
    self.check(op, "grad_out", grad_out, q.shape)
    *leading, head_dim = q.shape
    if out is None or record is None:
        out, record = self.empty(q.shape, op=op), self.empty((*leading, 4))
        attend(self, *map(HeadsView.of, (q, k, v, out)), pattern=params, record=record)
    self.check(op, "out", out, q.shape)
    self.check(op, "record", record, (*leading, 4), dtypes=("float32",))
    grad_q, grad_k, grad_v = (self.empty(x.shape, op=op) for x in (q, k, v))
    stats_delta, rows = self.empty((*leading, 8), op=op), record.size // 4
    self.run(
        "attention_backward_preprocess",
        cdiv(rows, 64),
        {"grad": grad_out, "out": out, "stats": record},
        {"stats_delta": stats_delta},
        {"rows": rows, "head_dim": head_dim},
        THREADS=64,
        ALIGNED=head_dim % 4 == 0,
    )
    inputs = {name: HeadsView.of(x) for name, x in (("q", q), ("k", k), ("v", v), ("grad", grad_out))}
    for shader, outputs in (
        ("attention_backward_dq", {"grad_q": HeadsView.of(grad_q)}),
        ("attention_backward_dkdv", {"grad_k": HeadsView.of(grad_k), "grad_v": HeadsView.of(grad_v)}),
    ):
        _run_tiled(self, shader, inputs, outputs, params, {"stats_delta": stats_delta}, {})
    return grad_q, grad_k, grad_v


def dropout_seed(seed: int | None, dropout_p: float) -> int | None:
    """Draws one if dropout needs it."""
    return random.SystemRandom().getrandbits(62) if seed is None and dropout_p else seed


def attend(self: Core, *heads: HeadsView, pattern: AttentionParams, record: Tensor | None = None) -> None:
    """Run attention on strided views, which are q, k, v and out. Low level: nothing is checked."""
    q, k, v, out = heads
    reads, writes = {"cu_seqlens": pattern.cu_seqlens}, {"stats": record}
    _run_tiled(self, "attention", {"q": q, "k": k, "v": v}, {"out": out}, pattern, reads, writes)


def _run_tiled(
    core: Core, shader: str, inputs: dict[str, HeadsView], outputs: dict[str, HeadsView],
    params: AttentionParams, extra_reads: Tensors, extra_writes: Tensors,
) -> None:  # fmt: skip
    """Run a shader built on `common/attention.wgsl`, with one workgroup for each tile of the outputs."""
    batch_size, num_heads, seqlen_q, head_dim = inputs["q"].shape
    _, num_kv_heads, seqlen_k, _ = inputs["k"].shape
    options = params.options
    window_left, window_right = options.window_size(2 * MAX_SEQLEN, 2 * MAX_SEQLEN)
    dropout_threshold, dropout_scale = threshold_and_scale(options.dropout_p)
    ints = {
        "num_heads": num_heads,
        "q_per_kv": num_heads // num_kv_heads,
        "seqlen_q": seqlen_q,
        "seqlen_k": seqlen_k,
        "window_left": window_left,
        "window_right": window_right,
        "dropout_threshold": dropout_threshold,
        "batch_size": batch_size,
        "causal_offset": seqlen_k - seqlen_q if params.causal_offset is None else params.causal_offset,
        "num_seqs": params.cu_seqlens.size - 1 if params.cu_seqlens else 0,
    }
    ints |= {f"seed{i}": ((params.seed >> 32 * i) + 2**31) % 2**32 - 2**31 for i in range(2)}  # as two i32
    for name, view in (inputs | outputs).items():
        ints[f"{name}_batch_stride"], ints[f"{name}_head_stride"], ints[f"{name}_row_stride"] = view.strides
        ints[f"{name}_offset"] = view.offset
    if params.mask is not None:
        mask_strides = contiguous_strides(params.mask.shape, (1,) * 4)
        ints |= {f"mask_stride{i}": stride for i, stride in enumerate(mask_strides)}
    floats = {"scale": options.scale, "softcap": options.softcap or 1, "dropout_scale": dropout_scale}
    _, out_heads, out_seqlen, _ = next(iter(outputs.values())).shape
    keys_per_query = min(seqlen_k, window_left + window_right + 2 * TILE)
    core.run(
        shader,
        batch_size * out_heads * cdiv(out_seqlen, TILE),
        {name: view.tensor for name, view in inputs.items()} | {"mask": params.mask, **extra_reads},
        {name: view.tensor for name, view in outputs.items()} | dict(extra_writes),
        {name: int(n) for name, n in ints.items()} | {name: float(x) for name, x in floats.items()},
        flops=8.0 * batch_size * num_heads * seqlen_q * keys_per_query * head_dim,
        HEAD_DIM=head_dim,
        ALIGNED=head_dim % 4 == 0,
        HAS_SOFTCAP=options.softcap is not None,
        HAS_DROPOUT=options.dropout_p > 0,
    )


def _check_attention(
    core: Core, op: str, q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None,
    mask: Tensor | None, scale: float | None, softcap: float | None, dropout_p: float,
    cu_seqlens: Tensor | None, causal_offset: int | None, seed: int | None,
) -> AttentionParams:  # fmt: skip
    check = Checks(op)
    core.check(op, "q", q, ("batch", "heads", "queries", "channels"))
    batch_size, num_heads, seqlen_q, head_dim = q.shape
    core.check(op, "k", k, (batch_size, "heads", "keys", head_dim))
    core.check(op, "v", v, k.shape)
    _, num_kv_heads, seqlen_k, _ = k.shape
    if num_kv_heads == 0 or num_heads % num_kv_heads:
        check.fail("k", f"have a number of heads that divides q's {num_heads}", num_kv_heads)
    check.integer("the number of channels", head_dim, 1, MAX_HEAD_DIM)
    check.integer("the number of tokens", max(seqlen_q, seqlen_k), 0, MAX_SEQLEN)
    options = Options(causal, window, head_dim**-0.5 if scale is None else scale, softcap, dropout_p, "")
    check_options(options)
    if mask is not None:
        core.check(op, "mask", mask, dtypes=("bool", *FLOATS))
        scores_shape = (batch_size, num_heads, seqlen_q, seqlen_k)
        sizes = zip(mask.shape[::-1], scores_shape[::-1], strict=False)
        if mask.ndim > 4 or any(size not in (1, expected) for size, expected in sizes):
            check.fail("mask", f"broadcast to {list(scores_shape)}", list(mask.shape))
    if cu_seqlens is not None:
        core.check(op, "cu_seqlens", cu_seqlens, ("documents + 1",), dtypes=("int32",))
        if batch_size != 1 or seqlen_q != seqlen_k or causal_offset or not cu_seqlens.size:
            got = (
                f"{cu_seqlens.size} entries, a batch of {batch_size}, {seqlen_q} queries and {seqlen_k} keys"
            )
            check.fail("cu_seqlens", "go with a batch of 1, as many queries as keys, and no offset", got)
    if causal_offset is not None:
        check.integer("causal_offset", causal_offset, -MAX_SEQLEN, MAX_SEQLEN)
    if seed is None and dropout_p:
        check.fail("seed", "be that of the forward pass, as there is dropout", None)
    check.integer("seed", 0 if seed is None else seed, 0, 2**63 - 1)
    return AttentionParams(options, mask, cu_seqlens, causal_offset, int(seed or 0))
