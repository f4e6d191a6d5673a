"""The feed-forward block as a module."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fusewright.nn.plain import is_plain_linear
from fusewright.ops.dropout_add import dropout_add, new_seed
from fusewright.ops.ffn import ffn
from fusewright.ops.linear_gelu.reference import ACTIVATIONS
from fusewright.runtime.checks import Checks
from fusewright.runtime.compat import own_parameters, submodules

_checks = Checks("FusedFFN")


class FusedFFN(nn.Module):
    """A fused feed-forward block: `x + dropout(fc2(activation(fc1(x))))`. `residual=False` omits the `x`.

    `activation_dropout` is the rate of a second dropout, after the activation.

    `fc1` and `fc2` are ordinary `nn.Linear`s. If one has been wrapped or hooked, as by LoRA or
    pruning, it is called as a module, unfused, so that nothing is bypassed.
    """

    activation_dropout = 0.0  # for modules that were pickled without it

    def __init__(
        self,
        embed_dim: int = 128,
        ffn_dim: int = 512,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        activation: str = "gelu",
        residual: bool = True,
        activation_dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _checks.integer("embed_dim", embed_dim, 1)
        _checks.integer("ffn_dim", ffn_dim, 1)
        _checks.number("dropout", dropout, 0, 1)
        _checks.number("activation_dropout", activation_dropout, 0, 1)
        _checks.choice("activation", activation, tuple(ACTIVATIONS))
        self.dropout, self.activation, self.residual = dropout, activation, residual
        self.activation_dropout = activation_dropout
        self.fc1 = nn.Linear(embed_dim, ffn_dim, bias, device, dtype)
        self.fc2 = nn.Linear(ffn_dim, embed_dim, bias, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw Xavier-uniform weights, and zero the biases."""
        for layer in (self.fc1, self.fc2):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

    @classmethod
    def from_sequential(cls, layers: Iterable[nn.Module], *, residual: bool = False) -> Self:
        """Convert `Linear, activation, Dropout, Linear, Dropout`, sharing their parameters.

        Either dropout may be left out. The activation is `nn.GELU`, `nn.ReLU` or `nn.SiLU`. The result
        computes what the sequence did, and adds its input if `residual` is true.
        """
        parts: list[Any] = list(layers)
        found = ", ".join(type(part).__name__ for part in parts)
        act_dropout, dropout = (
            parts.pop(i) if i < len(parts) and isinstance(parts[i], nn.Dropout) else None for i in (2, 3)
        )
        names = {nn.GELU: "gelu", nn.ReLU: "relu", nn.SiLU: "silu"}
        if (
            len(parts) != 3
            or type(parts[1]) not in names
            or not all(isinstance(p, nn.Linear) for p in parts[::2])
        ):
            expected = "be Linear, then GELU, ReLU or SiLU, perhaps Dropout, then Linear, and perhaps Dropout"
            _checks.fail("layers", expected, found)
        fc1, act, fc2 = parts
        if fc2.in_features != fc1.out_features:
            _checks.fail("the second Linear", f"take {fc1.out_features} features", fc2.in_features)
        if residual and fc2.out_features != fc1.in_features:
            _checks.fail(
                "the second Linear", f"give {fc1.in_features} features for a residual", fc2.out_features
            )
        activation = "gelu_tanh" if getattr(act, "approximate", "none") == "tanh" else names[type(act)]
        block = cls(
            1, 1, dropout.p if dropout else 0.0, activation=activation, residual=residual, device="meta"
        )
        block.activation_dropout = act_dropout.p if act_dropout else 0.0
        block.fc1, block.fc2, block.training = fc1, fc2, (dropout or act_dropout or fc1).training
        return block

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block to `x[..., embed_dim]`."""
        layers = submodules(self)
        fc1, fc2 = layers["fc1"], layers["fc2"]
        residual = x if self.residual else None
        p, act_p = (self.dropout, self.activation_dropout) if self.training else (0.0, 0.0)
        if is_plain_linear(fc1) and is_plain_linear(fc2):
            params1, params2 = own_parameters(fc1), own_parameters(fc2)
            return ffn(
                x,
                params1["weight"],
                params1.get("bias"),
                params2["weight"],
                params2.get("bias"),
                residual=residual,
                activation=self.activation,
                dropout_p=p,
                activation_dropout_p=act_p,
            )
        y = _dropout(fc2(_dropout(ACTIVATIONS[self.activation](fc1(x)), act_p)), p)
        return y if residual is None else residual + y

    def extra_repr(self) -> str:
        text = f"activation={self.activation!r}, dropout={self.dropout}, residual={self.residual}"
        return f"{text}, activation_dropout={self.activation_dropout}" if self.activation_dropout else text


def _dropout(x: Tensor, p: float) -> Tensor:
    return dropout_add(x, None, new_seed(x.device), p) if p else x
