"""A layer's mixture of experts, as the launches of `ops/moe`."""

from typing import NamedTuple

from torch import Tensor

from fusewright.llm.models.spec import MoESpec
from fusewright.llm.models.weights import ExpertLinear, Linear, MoE, RMSNorm
from fusewright.ops.common.projection import Fusion
from fusewright.ops.moe.kernels import MoELaunches, Workspace
from fusewright.ops.moe.weights import Router, Stack


class Experts(NamedTuple):
    """One layer's weights, with their launches."""

    launches: MoELaunches
    space: Workspace
    router: Router
    stacks: list[Stack]
    positions: Tensor | None

    @property
    def fuses_norms(self) -> bool:
        return self.launches.is_one_token

    @property
    def has_shared(self) -> bool:
        """Whether the launches compute the shared expert. If not, the caller fills `shared_product`."""
        return self.stacks[0].shared is not None

    @property
    def shared_product(self) -> Tensor:
        return self.space.products[-1]

    def route(self, x: Tensor, norm: RMSNorm | None) -> None:
        self.launches.route(x, norm.weight if norm else None, self.router, self.positions, self.space)

    def mix(self, x: Tensor, norm: RMSNorm | None, residual: Tensor | None, out: Tensor) -> None:
        self.launches.mix(
            x, norm.weight if norm else None, self.router, self.stacks, residual, out, self.space
        )


class ExpertsPlanner:
    """For one batch. Layers that are alike share their launches and their workspace."""

    def __init__(self, with_shared: bool, positions: Tensor | None = None) -> None:
        """`with_shared` adds a gated shared expert to the sum. Rows at negative `positions` are vacant."""
        self._with_shared, self._positions = with_shared, positions
        self._launches: dict[object, MoELaunches] = {}
        self._spaces: dict[MoESpec, Workspace] = {}

    def plan(self, x: Tensor, moe: MoE) -> Experts:
        spec, (router, stacks) = moe.spec, _weights(moe, self._with_shared)
        key = (spec, *[(stack.format, stack.stride, stack.shared is None) for stack in stacks])
        if key not in self._launches:
            glu = (spec.activation, spec.swiglu_limit or 0.0, spec.swiglu_alpha)
            fusion = Fusion(moe.norm.eps, moe.norm.offset, *glu)  # the router's norm has the same constants
            stride = 0 if self._positions is None else self._positions.stride(0)
            self._launches[key] = MoELaunches(x, router, stacks, spec.routing, fusion, stride)
        if spec not in self._spaces:
            self._spaces[spec] = self._launches[key].new_workspace()
        return Experts(self._launches[key], self._spaces[spec], router, stacks, self._positions)


def _weights(moe: MoE, with_shared: bool) -> tuple[Router, list[Stack]]:
    linears = (moe.gate, moe.up, moe.down)
    router = Router(moe.router.weight, moe.router.bias, moe.selection_bias, moe.expert_scales)
    stacks = [Stack(linear.weight, linear.out_features, linear.stride, linear.bias) for linear in linears]
    if with_shared and moe.shared is not None and moe.shared_gate is not None:
        router, shared = router._replace(shared_gate=moe.shared_gate.weight), moe.shared.linears
        if all(map(_is_alike, shared, linears)):
            stacks = [stack._replace(shared=own.weight) for stack, own in zip(stacks, shared, strict=True)]
    return router, stacks


def _is_alike(shared: Linear, experts: ExpertLinear) -> bool:
    """Whether a program can take the shared expert for one more of the others. See `select_pointer`."""
    own, other = shared.weight, experts.weight
    return (
        own.shape == (experts.out_features, other.shape[1])
        and getattr(own, "format", None) == getattr(other, "format", None)
        and shared.bias is experts.bias is None
        and not (own.data.data_ptr() | other.data.data_ptr() | own.data[0].nbytes) % 16
    )
