"""How the forward and backward kernels divide their work."""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.fourier_derivatives.reference import Layers
from fusewright.runtime.language import Constants, Scalar
from fusewright.runtime.launch import Launch
from fusewright.runtime.layout import cdiv, clamp, matrix_shape, mma_size, next_power_of_2
from fusewright.runtime.target import INTERPRETER, target_of


class ProblemShape(NamedTuple):
    in_features: int
    num_freqs: int
    hidden_size: int
    padded_hidden: int
    depth: int
    out_features: int
    activation: str
    num_pairs: int  # of distinct axes, whose mixed partials are wanted
    num_jets: int  # per point
    jet_size: int


class Config(NamedTuple):
    block_m: int  # points
    block_f: int  # frequencies
    num_warps: int  # 8 only at a hidden size of 128: at 64, Triton 3.6 generated code that faulted


class Tiling:
    """A problem shape, and one kernel's config for it. A work item is one jet of one tile of points.

    `select_config` takes the shape, and the number of jets per SM.
    """

    def __init__(
        self, select_config: Callable[[ProblemShape, float], Config], x: Tensor, b: Tensor, layers: Layers,
        activation: str, hessian: bool,
    ) -> None:  # fmt: skip
        self.device, self.target = x.device, target_of(x.device)
        self.num_points, in_features = matrix_shape(x)
        num_pairs = in_features * (in_features - 1) // 2 if hessian else 0
        self.shape = shape = ProblemShape(
            in_features=in_features,
            num_freqs=b.shape[1],
            hidden_size=len(layers.first_weight),
            padded_hidden=mma_size(len(layers.first_weight)),
            depth=len(layers.hidden_weight) + 1,
            out_features=len(layers.last_weight),
            activation=activation,
            num_pairs=num_pairs,
            num_jets=max(in_features, num_pairs),
            jet_size=5 if num_pairs else 3,
        )
        if self.target.has_tensor_memory:  # which Triton uses with 4 or 8 warps, and 3.6 overfills
            config = Config(16, 32, 2 if shape.padded_hidden <= 64 else 16)
        elif self.target.has_large_smem:
            config = select_config(shape, self.num_points * shape.num_jets / self.target.num_sms)
        else:  # not tuned; the interpreter's cost is per program
            config = Config(
                64 if self.target == INTERPRETER else 16, 32, 4 if shape.padded_hidden <= 64 else 8
            )
        self.config = config._replace(block_f=clamp(next_power_of_2(b.shape[1]), 16, config.block_f))
        self.num_work_items = cdiv(self.num_points, config.block_m) * shape.num_jets

    def launch(self, kernel: Any, num_programs: int) -> Launch:
        fixed = {"num_points": self.num_points, "SHAPE": self.shape, "CFG": self.config}
        return Launch(
            kernel, (num_programs,), self.device, num_warps=self.config.num_warps, num_stages=1, **fixed
        )


@triton.jit
def jet_axes(index: Scalar, SHAPE: Constants) -> tl.tuple:
    """The axes i and j of a point's jet number `index`.

    The first `in_features` jets have each i once, and the first `num_pairs` each unordered pair once. Only
    those deliver the derivatives along i, and the mixed one.
    """
    K: tl.constexpr = SHAPE.in_features
    return index % K, (index + 1 + index // K) % K
