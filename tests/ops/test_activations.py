"""The kernels' approximate activations, at every finite input, before rounding."""

import pytest
import torch
from support import DEVICE

from fusewright.ops.linear_gelu.reference import ACTIVATIONS

pytestmark = pytest.mark.kernels


def every_value(dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float().nan_to_num(0, 0, 0)
    # Accumulators are float32, so the activation also sees values between these.
    return torch.cat((x, torch.linspace(-12, 12, 2**18))).to(DEVICE)


def ours_and_exact(name, dtype, x):
    """Values and derivatives."""
    from probes import activation_probe

    from fusewright.ops.common.activations import Activation
    from fusewright.runtime.launch import Launch
    from fusewright.runtime.target import target_of

    values, derivatives = x.new_full((2, len(x)), torch.nan), torch.full_like(x, torch.nan)
    activation = Activation.of(name, dtype, target_of(DEVICE))
    Launch(activation_probe, (len(x) // 4096,), DEVICE, ACTIVATION=activation)(x, values, derivatives)
    exact = ACTIVATIONS[name](exact_x := x.double().requires_grad_())
    return values, derivatives, exact.detach(), torch.autograd.grad(exact.sum(), exact_x)[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_within_half_a_unit_in_the_last_place_or_1e_4(name, dtype):
    values, derivatives, exact, exact_derivatives = ours_and_exact(name, dtype, x := every_value(dtype))
    half_ulp = exact.abs().log2().floor().exp2() * torch.finfo(dtype).eps / 2
    assert ((values - exact).abs() <= half_ulp.clamp(min=1e-4)).all()
    assert (derivatives - exact_derivatives)[x.abs() < 1e12].abs().max() < 2.5e-4


def test_the_erf_gelu_has_float32_accuracy():
    x, finfo = every_value(torch.bfloat16), torch.finfo(torch.float32)
    values, derivatives, exact, exact_derivatives = ours_and_exact("gelu", torch.float32, x)
    assert ((values - exact).abs() <= 1.5 * finfo.eps * x.abs() + finfo.tiny).all()
    assert (derivatives - exact_derivatives).abs().max() < 2 * finfo.eps
