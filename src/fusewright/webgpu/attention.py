"""FlashAttention-2: the forward pass, and separate passes for dq and for dk and dv."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusewright.ops.attention.checks import MAX_CHANNELS, check_options
from fusewright.ops.attention.reference import Options
from fusewright.ops.dropout_add.reference import threshold_and_scale
from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv
from fusewright.webgpu.core import Tensors
from fusewright.webgpu.data import Data
from fusewright.webgpu.tensor import FLOATS, Tensor, strides_of

TILE = 64  # queries, and keys
MAX_TOKENS = 2**24  # the record holds positions in float32


class Heads(NamedTuple):
    """`[batch, heads, tokens, channels]`, anywhere in a tensor."""

    tensor: Tensor
    shape: tuple[int, ...]
    strides: Sequence[int]  # of the first three dimensions
    start: int = 0

    @staticmethod
    def of(x: Tensor) -> "Heads":
        return Heads(x, x.shape, strides_of(x.shape)[:3])


class Pattern(NamedTuple):
    """Everything that decides which weights there are."""

    options: Options
    mask: Tensor | None = None
    cu_seqlens: Tensor | None = None
    offset: int | None = None
    seed: int = 0


class Attention(Data):
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, window: int | None = None,
        mask: Tensor | None = None, scale: float | None = None, softcap: float | None = None,
        dropout_p: float = 0.0, cu_seqlens: Tensor | None = None, causal_offset: int | None = None,
        seed: int | None = None, with_record: bool = False,
    ) -> Any:  # fmt: skip
        """As `fusewright.attention`.

        Args:
            causal_offset: the first query's position among the keys. By default the last ones line up.
            seed: decides what dropout drops. `attention_backward` needs the same one.
            with_record: return `(out, record)`, which spares `attention_backward` a forward pass.
        """
        seed = random.SystemRandom().getrandbits(62) if seed is None and dropout_p else seed
        settings = (causal, window, scale, softcap, dropout_p)
        pattern = self._pattern("attention", q, k, v, settings, mask, cu_seqlens, causal_offset, seed)
        out = self.empty(q.shape, op="attention")
        record = self.empty((*q.shape[:3], 4)) if with_record else None
        self.attend(*map(Heads.of, (q, k, v, out)), pattern=pattern, record=record)
        return (out, record) if with_record else out

    def attention_backward(
        self, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False,
        window: int | None = None, mask: Tensor | None = None, scale: float | None = None,
        softcap: float | None = None, dropout_p: float = 0.0, cu_seqlens: Tensor | None = None,
        causal_offset: int | None = None, seed: int | None = None, out: Tensor | None = None,
        record: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        """The gradients of q, k and v. Without both `out` and `record`, the forward pass runs again."""
        op, settings = "attention_backward", (causal, window, scale, softcap, dropout_p)
        pattern = self._pattern(op, q, k, v, settings, mask, cu_seqlens, causal_offset, seed)
        self.check(op, "grad_out", grad_out, q.shape)
        if out is None or record is None:
            out, record = self.empty(q.shape, op=op), self.empty((*q.shape[:3], 4))
            self.attend(*map(Heads.of, (q, k, v, out)), pattern=pattern, record=record)
        self.check(op, "out", out, q.shape)
        self.check(op, "record", record, (*q.shape[:3], 4), dtypes=("float32",))
        grad_q, grad_k, grad_v = (self.empty(x.shape, op=op) for x in (q, k, v))
        notes, rows = self.empty((*q.shape[:3], 8), op=op), record.size // 4
        reads = {"grad": grad_out, "out": out, "record": record}
        numbers = {"rows": rows, "channels": q.shape[3]}
        self.run(
            "attention_notes",
            cdiv(rows, 64),
            reads,
            {"notes": notes},
            numbers,
            THREADS=64,
            ALIGNED=q.shape[3] % 4 == 0,
        )
        inputs = dict(zip(("q", "k", "v", "grad"), map(Heads.of, (q, k, v, grad_out)), strict=True))
        self._walk("attention_queries", inputs, {"grad_q": Heads.of(grad_q)}, pattern, {"notes": notes}, {})
        results = {"grad_k": Heads.of(grad_k), "grad_v": Heads.of(grad_v)}
        self._walk("attention_keys", inputs, results, pattern, {"notes": notes}, {})
        return grad_q, grad_k, grad_v

    def attend(self, *heads: Heads, pattern: Pattern, record: Tensor | None = None) -> None:
        """The forward pass from q, k and v to out, without checks."""
        inputs, borders = dict(zip("qkv", heads, strict=False)), {"borders": pattern.cu_seqlens}
        self._walk("attention", inputs, {"out": heads[3]}, pattern, borders, {"record": record})

    def _walk(
        self, shader: str, inputs: dict[str, Heads], results: dict[str, Heads], pattern: Pattern,
        reads: Tensors, writes: Tensors,
    ) -> None:  # fmt: skip
        """A workgroup for each tile of the results."""
        (batch, heads, queries, channels), (_, kv_heads, keys, _) = inputs["q"].shape, inputs["k"].shape
        options, views = pattern.options, inputs | results
        before, after = options.reach(2 * MAX_TOKENS, 2 * MAX_TOKENS)
        threshold, kept_scale = threshold_and_scale(options.dropout_p)
        numbers = {"heads": heads, "sharing": heads // kv_heads, "queries": queries, "keys": keys}
        numbers |= {"before": before, "after": after, "threshold": threshold, "batch": batch}
        numbers |= {"shift": keys - queries if pattern.offset is None else pattern.offset}
        numbers |= {"documents": pattern.cu_seqlens.size - 1 if pattern.cu_seqlens else 0}
        numbers |= {f"seed{i}": ((pattern.seed >> 32 * i) + 2**31) % 2**32 - 2**31 for i in range(2)}
        for name, view in views.items():
            numbers |= {f"{name}{i}": int(value) for i, value in enumerate((*view.strides, view.start))}
        if pattern.mask is not None:
            numbers |= {f"mask{i}": step for i, step in enumerate(strides_of(pattern.mask.shape, (1,) * 4))}
        floats = {"scale": options.scale, "softcap": options.softcap or 1, "kept_scale": kept_scale}
        own = next(iter(results.values())).shape
        self.run(
            shader,
            own[0] * own[1] * cdiv(own[2], TILE),
            {name: view.tensor for name, view in inputs.items()} | {"mask": pattern.mask, **reads},
            {name: view.tensor for name, view in results.items()} | dict(writes),
            {name: int(n) for name, n in numbers.items()} | {name: float(x) for name, x in floats.items()},
            flops=8.0 * batch * heads * queries * min(keys, before + after + 2 * TILE) * channels,
            CHANNELS=channels,
            ALIGNED=channels % 4 == 0,
            CAPPED=options.softcap is not None,
            DROPS=options.dropout_p > 0,
        )

    def _pattern(
        self, op: str, q: Tensor, k: Tensor, v: Tensor, settings: tuple[Any, ...], mask: Any, cu_seqlens: Any,
        offset: Any, seed: Any,
    ) -> Pattern:  # fmt: skip
        check, (causal, window, scale, softcap, dropout_p) = Checks(op), settings
        self.check(op, "q", q, ("batch", "heads", "queries", "channels"))
        batch, heads, queries, channels = q.shape
        self.check(op, "k", k, (batch, "heads", "keys", channels))
        self.check(op, "v", v, k.shape)
        if k.shape[1] == 0 or heads % k.shape[1]:
            check.fail("k", f"have a number of heads that divides q's {heads}", k.shape[1])
        check.integer("the number of channels", channels, 1, MAX_CHANNELS)
        check.integer("the number of tokens", max(queries, k.shape[2]), 0, MAX_TOKENS)
        options = Options(causal, window, channels**-0.5 if scale is None else scale, softcap, dropout_p, "")
        check_options(options)
        if mask is not None:
            self.check(op, "mask", mask, dtypes=("bool", *FLOATS))
            full = (batch, heads, queries, k.shape[2])
            if mask.ndim > 4 or any(
                n not in (1, want) for n, want in zip(mask.shape[::-1], full[::-1], strict=False)
            ):
                check.fail("mask", f"broadcast to {list(full)}", list(mask.shape))
        if cu_seqlens is not None:
            self.check(op, "cu_seqlens", cu_seqlens, ("documents + 1",), dtypes=("int32",))
            if batch != 1 or queries != k.shape[2] or offset or not cu_seqlens.size:
                got = (
                    f"{cu_seqlens.size} borders, a batch of {batch}, {queries} queries and {k.shape[2]} keys"
                )
                check.fail("cu_seqlens", "go with a batch of 1, as many queries as keys, and no offset", got)
        if offset is not None:
            check.integer("causal_offset", offset, -MAX_TOKENS, MAX_TOKENS)
        if seed is None and dropout_p:
            check.fail("seed", "be that of the forward pass, as there is dropout", None)
        check.integer("seed", 0 if seed is None else seed, 0, 2**63 - 1)
        return Pattern(options, mask, cu_seqlens, offset, int(seed or 0))
