"""The gated delta rule for sequences of one length, in two launches.

No state but the last is written to memory. `chunks.py` has the formulas, and says where they round.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.gated_delta_rule import chunks
from fusewright.ops.gated_delta_rule.chunks import prepare_chunk, scan_chunks, scan_position
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Constants, Pointer, Scalar, Strides
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of


@triton.jit(do_not_specialize=["length"])
def delta_prepare_kernel(
    q: Pointer, k: Pointer, g: Pointer, beta: Pointer, scratch: tl.tuple, length: Scalar, q_strides: Strides,
    k_strides: Strides, C: Constants,
) -> None:  # fmt: skip
    slot, num_chunks = tl.program_id(0), tl.cdiv(length, C.chunk)
    head, chunk = slot % C.v_heads, slot // C.v_heads
    sequence, first = (chunk // num_chunks).to(tl.int64), chunk % num_chunks * C.chunk
    tokens, k_head = first + tl.arange(0, C.chunk), head // (C.v_heads // C.k_heads)
    gates = (sequence * length + tokens) * C.v_heads + head
    prepare_chunk(
        _head(q, q_strides, sequence, k_head),
        _head(k, k_strides, sequence, k_head),
        tl.load(g + gates, mask=tokens < length, other=0.0).to(tl.float32),
        tl.load(beta + gates, mask=tokens < length, other=0.0).to(tl.float32),
        scratch, slot, first, length, C,
    )  # fmt: skip


@triton.jit(do_not_specialize=["length"])
def delta_scan_kernel(
    q: Pointer, k: Pointer, v: Pointer, scratch: tl.tuple, initial_state: Pointer, out: Pointer,
    final_state: Pointer, length: Scalar, q_strides: Strides, k_strides: Strides, v_strides: Strides,
    PROGRAMS: tl.constexpr, C: Constants,
) -> None:  # fmt: skip
    sequence = tl.program_id(0).to(tl.int64) // PROGRAMS
    head, columns, offsets, mask = scan_position(tl.program_id(0) % PROGRAMS, C)
    k_head, own_state = head // (C.v_heads // C.k_heads), sequence * C.v_heads * C.k_dim * C.v_dim + offsets
    if initial_state is None:
        state = tl.zeros((C.columns, C.block_k), tl.float32)
    else:
        state = tl.load(initial_state + own_state, mask=mask, other=0.0).to(tl.float32)
    queries, keys = _head(q, q_strides, sequence, k_head), _head(k, k_strides, sequence, k_head)
    values, slot = _head(v, v_strides, sequence, head), sequence * tl.cdiv(length, C.chunk) * C.v_heads + head
    outputs = (out + (sequence * length * C.v_heads + head) * C.v_dim, C.v_heads * C.v_dim, 1)
    state = scan_chunks(state, queries, keys, values, outputs, scratch, slot, columns, 0, length, C)
    tl.store(final_state + own_state, state, mask=mask)


@triton.jit
def _head(x: Pointer, strides: Strides, sequence: Scalar, head: Scalar) -> tl.tuple:
    return x + sequence * strides[0] + head.to(tl.int64) * strides[2], strides[1], strides[3]


def plan(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None) -> Function:
    (batch, length, v_heads, v_dim), (k_heads, k_dim), device = v.shape, k.shape[2:], q.device
    config = chunks.config(k_heads, v_heads, k_dim, v_dim, q.dtype, target_of(device))
    shared = {"length": length, "q_strides": q.stride(), "k_strides": k.stride(), "C": config}
    num_chunks, programs = batch * cdiv(length, config.chunk), config.scan_programs
    prepare = Launch(delta_prepare_kernel, (num_chunks * v_heads,), device, **shared)
    scan = Launch(
        delta_scan_kernel, (batch * programs,), device, v_strides=v.stride(), PROGRAMS=programs, **shared
    )
    new_scratch = [
        allocator((num_chunks, v_heads, size), dtype, device)
        for size, dtype in chunks.scratch_layout(config, q.dtype)
    ]
    new_out = allocator(v.shape, v.dtype, device)
    new_state = allocator((batch, v_heads, k_dim, v_dim), torch.float32, device)

    def run(
        q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        scratch, out, final_state = tuple([new() for new in new_scratch]), new_out(), new_state()
        prepare(q, k, g.contiguous(), beta.contiguous(), scratch)
        initial_state = None if initial_state is None else initial_state.contiguous()
        scan(q, k, v, scratch, initial_state, out, final_state)
        return out, final_state

    return run
