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
_LOAD = tl.constexpr("ld.relaxed.gpu.global.b32 $0, [$1];")
_EMPTY = tl.constexpr(-1)  # as bits
_MAX_POLLS = 2**25  # tens of seconds; then the launch fails instead of hanging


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
def poll(slots: tl.tuple) -> tl.tuple:
    """Start loading a tuple of blocks of slots. Work between this and `receive` hides the latency."""
    seen: tl.tuple = ()
    for i in tl.static_range(len(slots)):
        if _INTERPRETED:
            seen += (tl.atomic_or(slots[i].to(tl.pointer_type(tl.int32)), 0),)
        else:
            seen += (tl.inline_asm_elementwise(_LOAD, "=r,l", [slots[i]], tl.int32, False, 1),)
    return seen


@triton.jit
def receive(slots: tl.tuple, seen: tl.tuple) -> tl.tuple:
    """The values of `slots`, given what `poll` saw. The loop is PTX, as Triton pipelines no outer loop."""
    if _INTERPRETED:
        return [tl.where(bits == _EMPTY, 0, bits).to(tl.float32, bitcast=True) for bits in seen]
    else:
        N: tl.constexpr = len(slots)
        return tl.inline_asm_elementwise(_spin(N), _operands(N), slots + seen, _dtypes(N), False, 1)


@triton.constexpr_function
def _spin(n: int) -> str:
    each = lambda text: " ".join(text.format(i=i, slot=n + i, seen=2 * n + i) for i in range(n))  # noqa: E731
    return f"""{{
    .reg .pred p; .reg .b32 polls, top, v<{n}>;
    {each("mov.b32 v{i}, ${seen};")}
    mov.u32 polls, 0;
    bra check;
    again: add.u32 polls, polls, 1; setp.eq.u32 p, polls, {_MAX_POLLS}; @p trap;
    {each("ld.relaxed.gpu.global.b32 v{i}, [${slot}];")}
    check: mov.u32 top, 0; {each("max.u32 top, top, v{i};")}
    setp.eq.s32 p, top, {_EMPTY.value}; @p bra again;
    {each("mov.b32 ${i}, v{i};")}
    }}"""


@triton.constexpr_function
def _dtypes(n: int) -> tuple[tl.dtype, ...]:
    return (tl.float32,) * n


@triton.constexpr_function
def _operands(n: int) -> str:
    return ",".join(["=f"] * n + ["l"] * n + ["r"] * n)
