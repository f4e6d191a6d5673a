"""out = residual + Σ weight · down(glu(gate(x), up(x))), over the experts that a router picks for each token.

Routing never leaves the device, so the launches are the same for every input. One token takes three, with
its RMS norms fused: `routing`, and two of `gemv`. More take four: `routing`, two of `grouped_gemm`, and
`combine`. Either way only the chosen experts' weights are read, and each of those once.

The activations are rounded to the dtype of x, and in a batch so is each expert's output. The rest is float32.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.common.prefetch import NO_PREFETCH
from fusewright.ops.common.projection import NO_FUSION, Fusion, uses_gemv
from fusewright.ops.moe import combine, gemv, grouped_gemm, routing
from fusewright.ops.moe.reference import Routing
from fusewright.ops.moe.weights import Router, Shape, Stack, pointers
from fusewright.runtime.allocation import allocator
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, next_power_of_2
from fusewright.runtime.op import Function
from fusewright.runtime.target import target_of


class Workspace(NamedTuple):
    """Layers of one shape may share one, since each leaves its counters at 0."""

    logits: Tensor
    weights: Tensor  # [slots, tokens], as are the next two
    activated: Tensor
    products: Tensor
    members: Tensor  # each expert's pairs
    counts: Tensor  # of `members`
    counters: Tensor  # of the programs that have finished a tile


class MoELaunches:
    """For contiguous tensors, and any layer whose weights have the shapes and formats of these.

    With a shared gate there is one more slot. If the stacks have no shared expert, the caller fills that slot
    of `Workspace.products`.
    """

    def __init__(
        self, x: Tensor, router: Router, stacks: Sequence[Stack], rule: Routing,
        fusion: Fusion = NO_FUSION, position_stride: int = 0,
    ) -> None:  # fmt: skip
        (M, K), E, (gate, up, down) = x.shape, len(router.weight), stacks
        self._like, self._target, self._rule = x.new_empty(0), target_of(x.device), rule
        self.is_one_token = uses_gemv(M, max(K, gate.out_features), x.dtype)  # only then are norms fused
        self._num_tokens, self._num_experts, self._block_e = M, E, next_power_of_2(E + 1)
        self._sizes, has_shared = (gate.out_features, K), router.shared_gate is not None
        self._num_slots, self._own_slots = rule.top_k + has_shared, rule.top_k + (down.shared is not None)

        tile = routing.config(M, E, K, x.dtype, self._target)
        self._route = Launch(
            routing.route_kernel,
            (cdiv(M, tile.block_m), cdiv(E, tile.block_n) + has_shared),
            x.device,
            M=M,
            position_stride=position_stride,
            FUSION=fusion,
            ROUTING=rule,
            E=E,
            K=K,
            **tile.options(),
        )
        plan = self._plan_gemv if self.is_one_token else self._plan_grouped_gemm
        self._gate_up, self._down = plan((gate, up), fusion), plan((down,), NO_FUSION)
        self._combine = Launch(
            combine.combine_kernel,
            (M, cdiv(K, combine.BLOCK.value)),
            x.device,
            M=M,
            N=K,
            SLOTS=self._num_slots,
            BLOCK_E=self._block_e,
            USE_PDL=tile.use_pdl,
            launch_pdl=tile.use_pdl,
        )

    def new_workspace(self) -> Workspace:
        M, E, slots, new = self._num_tokens, self._num_experts, self._num_slots, self._like.new_empty
        intermediate_size, hidden_size = self._sizes
        return Workspace(
            logits=new(M * (E + 1), dtype=torch.float32),
            weights=new(slots, M, dtype=torch.float32),
            activated=new(slots, M, intermediate_size),
            products=new(slots, M, hidden_size, dtype=torch.float32 if self.is_one_token else None),
            members=new(E + 1, M, dtype=torch.int32),
            counts=self._like.new_zeros(self._block_e, dtype=torch.int32),
            counters=self._like.new_zeros(hidden_size if self.is_one_token else M, dtype=torch.int64),
        )

    def route(
        self, x: Tensor, norm_weight: Tensor | None, router: Router, positions: Tensor | None,
        space: Workspace,
    ) -> None:  # fmt: skip
        """Of a batch, rows with negative `positions` are vacant."""
        grouping = (positions, space.counters, space.weights, space.members, space.counts)
        self._route(x, norm_weight, *router, space.logits, *([None] * 5 if self.is_one_token else grouping))

    def mix(
        self, x: Tensor, norm_weight: Tensor | None, router: Router, stacks: Sequence[Stack],
        residual: Tensor | None, out: Tensor, space: Workspace,
    ) -> None:  # fmt: skip
        """After `route`. `out` may alias `x` and `residual`."""
        gate_up, down, terms = pointers(stacks[:2]), pointers(stacks[2:]), (space.weights, residual, out)
        if self.is_one_token:
            choice = (space.logits, router.selection_bias)
            self._gate_up(
                x, norm_weight, *gate_up, *choice, router.expert_scales, space.weights, space.activated
            )
            self._down(space.activated, *down, *choice, space.products, space.counters, *terms)
        else:
            self._gate_up(x, *gate_up, space.members, space.counts, space.activated)
            self._down(space.activated, *down, space.members, space.counts, space.products)
            self._combine(space.products, *terms, space.counts)

    def _plan_gemv(self, stacks: Sequence[Stack], fusion: Fusion) -> Launch:
        x = self._like.new_empty(1, stacks[0].weight.shape[1])
        slots = self._own_slots
        method, tile = gemv.config(x, stacks, slots, slots == self._num_slots, self._target)
        num_tiles, options = cdiv(stacks[0].out_features, tile.block_n), self._options(stacks, fusion, tile)
        options.update(METHOD=method, ROUTING=self._rule, NUM_WARPS=tile.num_warps, SLOTS=self._num_slots)
        if len(stacks) == 2:
            return Launch(gemv.expert_gate_up_kernel, (num_tiles + 1, slots), x.device, **options)
        grid = (num_tiles, 1 if method == "every_slot" else slots)
        return Launch(gemv.expert_down_kernel, grid, x.device, BLOCK_N=tile.block_n, **options)

    def _plan_grouped_gemm(self, stacks: Sequence[Stack], fusion: Fusion) -> Launch:
        num_pairs, E = self._num_tokens * self._own_slots, self._num_experts
        tile = grouped_gemm.config(num_pairs / E, stacks, self._like.dtype, self._target)
        num_tiles = grouped_gemm.max_tiles(num_pairs, E + 1, tile.block_m)
        return Launch(
            grouped_gemm.grouped_gemm_kernel,
            (num_tiles * cdiv(stacks[0].out_features, tile.block_n),),
            self._like.device,
            M=self._num_tokens,
            BLOCK_E=self._block_e,
            IS_SKINNY=not isinstance(tile, grouped_gemm.Tile),
            **self._options(stacks, fusion, tile),
        )

    def _options(self, stacks: Sequence[Stack], fusion: Fusion, tile: Any) -> dict[str, Any]:
        return {
            "FUSION": fusion,
            "SHAPE": Shape.of(stacks, self._num_experts),
            "LAYOUTS": tuple(stack.layout for stack in stacks),
            "TILE": tile._replace(use_pdl=self._target.supports_pdl),
            "PREFETCH": NO_PREFETCH,
            "num_warps": tile.num_warps,
            "num_stages": 1,  # the one loop that is pipelined has its own
            "launch_pdl": self._target.supports_pdl,
            **({"maxnreg": tile.max_registers} if getattr(tile, "max_registers", 0) else {}),
        }


def plan(
    x: Tensor, w_router: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, top_k: int, normalize: bool
) -> Function:
    def as_stacks(*weights: Tensor) -> list[Stack]:
        return [Stack(w.contiguous().flatten(0, 1), w.shape[1], w.shape[1]) for w in weights]

    rule, stacks = Routing(top_k, normalize=normalize), as_stacks(w_gate, w_up, w_down)
    launches = MoELaunches(x.reshape(-1, x.shape[-1]), Router(w_router), stacks, rule)
    new_out = allocator(x.shape, x.dtype, x.device)

    def run(x: Tensor, w_router: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *_: Any) -> Tensor:
        x, router, stacks = x.contiguous(), Router(w_router.contiguous()), as_stacks(w_gate, w_up, w_down)
        # The GEMVs read weights before their PDL wait. That is safe, since zeroing this comes before them.
        space = launches.new_workspace()
        launches.route(x, None, router, None, space)
        launches.mix(x, None, router, stacks, None, out := new_out(), space)
        return out

    return run
