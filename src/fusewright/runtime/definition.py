"""What an op declares about itself."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

Function = Callable[..., Any]


@dataclass(eq=False)
class OpDefinition:
    """Each callback takes the op's arguments by position.

    Attributes:
        schema: name and signature, in `torch.library`'s notation.
        reference: the definition, in plain PyTorch.
        normalize_args: returns the arguments with any options filled in that follow from the signature.
            It runs once per plan, and must be idempotent.
        check: raises for bad arguments. It may look at anything but tensor values.
        plan: `module:function` under `ops`, which returns the fused op for the arguments' signature. By
            default it is `<name>.kernels:plan`.
        backward: `(needs, grads, *args, *saved outputs)` to one gradient per argument, or None if the op
            has no gradient. Second derivatives are taken through the reference, and with
            `gradients.through_reference` so are the first.
        unsaved_args: positions of the arguments that `backward` gets as None. The op must be linear in
            them, unless `backward_uses_result`.
        saved_outputs: positions of the outputs that `backward` gets. All but output 0 exist only for that,
            come last, and may be left out of what a call returns.
        meta_impl: returns empty outputs, for tracing. By default they are the reference's, made contiguous.
        returns_input: whether a fused call that records gradients also returns its first argument, last.
            `backward` then gets the gradient that later ops give that tensor, to add in the same kernel.
        backward_uses_result: whether `backward` also gets the last output, last, and is differentiable.
        is_supported: whether the kernel can take these arguments.
        limits: what `is_supported` asks, in words, for the `triton` backend's warning. Only an op whose
            `decomposition` is other kernels may do without.
        is_profitable: whether `auto` should let it.
        decomposition: the op in terms of other ops, for when the kernel is unsupported or unprofitable.
            Without it the reference runs.
        cpu_impl: returns what `auto` should run on a CPU in place of the reference, or None. Its gradient
            is `backward`.
    """

    schema: str
    _: KW_ONLY
    reference: Function
    normalize_args: Function = lambda *args: args
    check: Function = lambda *args: None
    plan: str | None = None
    backward: Function | None = None
    unsaved_args: tuple[int, ...] = ()
    saved_outputs: tuple[int, ...] = ()
    meta_impl: Function | None = None
    returns_input: bool = False
    backward_uses_result: bool = False
    is_supported: Function = lambda *args: True
    limits: str = ""
    is_profitable: Function = lambda *args: True
    decomposition: Function | None = None
    cpu_impl: Function = lambda *args: None

    @property
    def name(self) -> str:
        return self.schema.partition("(")[0]
