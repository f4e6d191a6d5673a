"""The decode step, as fused launches over buffers that never move."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.llm.backends.cuda import decode_attention
from fusewright.llm.backends.cuda.buffers import Buffers
from fusewright.llm.backends.cuda.projections import DecodeProjections
from fusewright.llm.backends.cuda.sampler import Sampler
from fusewright.llm.backends.torch_backend import TorchBackend
from fusewright.llm.models.forward import forward
from fusewright.llm.models.spec import RopeSpec
from fusewright.llm.models.weights import Attention
from fusewright.ops.quantized_linear import QuantizedWeight, dequant
from fusewright.runtime.language import Pointer, Scalar, block_indices, pdl_launch_dependents
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv
from fusewright.runtime.target import target_of

EMBED_BLOCK = 256


@triton.jit
def embed_kernel(
    tokens: Pointer, positions: Pointer, embedding: Pointer, inv_freq: Pointer, x: Pointer, cos_sin: Pointer,
    attention_factor: Scalar, HIDDEN_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Look up each row's token, and compute the cos and sin of its position.

    It is launched without PDL, so the whole step comes after everything queued before it.
    """
    pdl_launch_dependents(USE_PDL)
    block, row = tl.program_id(0), tl.program_id(1)
    n = block_indices(block, BLOCK)
    token, position = tl.load(tokens + row), tl.load(positions + row)
    frequency = tl.load(inv_freq + n, mask=n < HEAD_DIM, other=0.0)
    if embedding is not None:
        values = tl.load(embedding + token * HIDDEN_SIZE + n, mask=n < HIDDEN_SIZE)
        tl.store(x + row * HIDDEN_SIZE + n, values, mask=n < HIDDEN_SIZE)
    angle = position.to(tl.float32) * frequency
    tl.store(cos_sin + 2 * row * HEAD_DIM + n, tl.cos(angle) * attention_factor, mask=n < HEAD_DIM)
    tl.store(cos_sin + (2 * row + 1) * HEAD_DIM + n, tl.sin(angle) * attention_factor, mask=n < HEAD_DIM)


class DecodeSteps:
    """One token for each of `rows` rows. Only the first run allocates, so a later one can be captured."""

    def __init__(self, backend: TorchBackend, rows: int) -> None:
        model, device = backend.model, backend.device
        self.backend, self.rows, self.target = backend, rows, target_of(device)
        self.buffers = Buffers(rows, backend.dtype, device, zeroed=True)
        self.projections = DecodeProjections(model, self.buffers, self.target)
        self.sampler = Sampler(rows, model.spec.vocab_size, device, self.target.supports_pdl)
        # The address and the capacity of each row's KV cache.
        self.kv_caches = torch.zeros(len(model.layers), rows, 2, dtype=torch.int64, device=device)

    def run(self) -> None:
        self.sampler(self.projections.norm_logits(forward(self.backend.model, self)))

    def embed(self) -> Tensor:
        model, device, sampler = self.backend.model, self.backend.device, self.sampler
        hidden_size, table = model.spec.hidden_size, model.embedding
        x = self.buffers.get("hidden", hidden_size)
        if isinstance(table, QuantizedWeight):
            dequant.launcher(self.rows, hidden_size, table.format, device)(table.data, sampler.tokens, x)
            table = None
        for rope, inv_freq in self.backend.inv_freq.items():
            launch = Launch(
                embed_kernel,
                (cdiv(max(hidden_size, len(inv_freq)), EMBED_BLOCK), self.rows),
                device,
                attention_factor=rope.attention_factor,
                HIDDEN_SIZE=hidden_size,
                HEAD_DIM=len(inv_freq),
                BLOCK=EMBED_BLOCK,
                USE_PDL=self.target.supports_pdl,
            )
            launch(sampler.tokens, sampler.positions, table, inv_freq, x, self._cos_sin(rope))
            table = None
        return x

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        spec, index, device = attention.spec, attention.layer_index, self.backend.device
        config = decode_attention.config(spec, self.rows, q.dtype, self.target)
        num_splits = decode_attention.split_count(self.rows, spec.num_kv_heads, self.target)
        partial_out = self.buffers.get(
            "partial_out", spec.num_heads, num_splits, spec.head_dim, dtype=torch.float32
        )
        partial_lse = self.buffers.get("partial_lse", spec.num_heads, num_splits, dtype=torch.float32)
        out, positions = self.buffers.get("attended", spec.q_size), self.sampler.positions
        prefetch, mlp_weights = self.projections.gate_up_prefetch(self.backend.model.layers[index].mlp)
        common = {"window": spec.window, "C": config, "launch_pdl": config.use_pdl}

        attend = Launch(
            decode_attention.decode_attention_kernel,
            (num_splits, spec.num_kv_heads, self.rows),
            device,
            scale=spec.scale * math.log2(math.e),
            eps=attention.norm.eps,
            PREFETCH=prefetch,
            num_warps=config.num_warps,
            num_stages=1,
            **common,
        )
        inputs = (q, k, v, attention.q_norm, attention.k_norm, self._cos_sin(spec.rope))
        attend(*inputs, positions, self.kv_caches[index], partial_out, partial_lse, *mlp_weights)
        grid = (cdiv(spec.head_dim, decode_attention.MERGE_BLOCK.value), spec.num_heads, self.rows)
        merge = Launch(
            decode_attention.merge_splits_kernel, grid, device, num_splits=num_splits, num_warps=1, **common
        )
        merge(positions, partial_out, partial_lse, out)
        return out

    def _cos_sin(self, rope: RopeSpec) -> Tensor:
        return self.buffers.get(rope, 2, 2 * len(rope.inv_freq), dtype=torch.float32)
