"""An all-reduce within one launch, among the programs that share a `program_id(1)`.

They exchange float32 partial sums through a mailbox in global memory, which starts filled with a NaN that no
program sends. A value is its own flag, so no fence is needed. Every reader adds in the same order.

The GPU starts programs in the order of their ids, so a group can finish as long as it fits on the GPU whole.
"""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime import launch
from fusewright.runtime.allocation import allocator
from fusewright.runtime.language import Block, Pointer

_INTERPRETED = tl.constexpr(launch.INTERPRETED)
_EMPTY = tl.constexpr(-1)  # as bits


def with_mailbox(kernel: launch.Launch, shape: Sequence[int], device: torch.device) -> Callable[..., None]:
    """A function that launches `kernel` with an empty mailbox as its last tensor."""
    new_mailbox = allocator(shape, torch.int32, device)

    def run(*tensors: Tensor | None) -> None:
        mailbox = new_mailbox().fill_(_EMPTY.value).view(torch.float32)
        if launch.INTERPRETED:  # it runs one program at a time, so they only get to send the first time
            kernel(*tensors, mailbox)
        kernel(*tensors, mailbox)

    return run


@triton.jit
def send(slots: Pointer, values: Block, mask: Block) -> None:
    values = tl.where(values == values, values, float("nan"))
    if _INTERPRETED:
        tl.atomic_xchg(slots.to(tl.pointer_type(tl.int32)), values.to(tl.int32, bitcast=True), mask=mask)
    else:
        tl.store(slots, values, mask=mask, cache_modifier=".cg")


@triton.jit
def poll(slots: Pointer) -> Block:
    """Start loading the slots' bits. Work between this and `receive` hides the latency."""
    if _INTERPRETED:
        return tl.atomic_or(slots.to(tl.pointer_type(tl.int32)), 0)
    else:
        load: tl.constexpr = "ld.relaxed.gpu.global.b32 $0, [$1];"
        return tl.inline_asm_elementwise(load, "=r,l", [slots], tl.int32, False, 1)


@triton.jit
def receive(slots: Pointer, seen: Block) -> Block:
    """The values of `slots`, given what `poll` saw. The loop is PTX, as Triton pipelines no outer loop.

    After 2²⁵ polls, which take tens of seconds, the launch fails instead of hanging.
    """
    if _INTERPRETED:
        return tl.where(seen == _EMPTY, 0, seen).to(tl.float32, bitcast=True)
    else:
        return tl.inline_asm_elementwise(
            """{
            .reg .pred p; .reg .b32 polls, bits;
            mov.b32 bits, $2; mov.u32 polls, 0;
            bra check;
            again: add.u32 polls, polls, 1; setp.eq.u32 p, polls, 0x2000000; @p trap;
            ld.relaxed.gpu.global.b32 bits, [$1];
            check: setp.eq.s32 p, bits, -1; @p bra again;
            mov.b32 $0, bits;
            }""",
            "=f,l,r", [slots, seen], tl.float32, False, 1,
        )  # fmt: skip
