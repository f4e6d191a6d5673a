"""The approximate activations of the 16-bit kernels, at every finite input, before rounding."""

import pytest
import torch
from support import DEVICE

from fusewright.ops.linear_gelu.reference import ACTIVATIONS

pytestmark = pytest.mark.kernels


def every_value(dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float().nan_to_num(0, 0, 0)
    # Accumulators are float32, so the activation also sees values between these.
    return torch.cat((x, torch.linspace(-12, 12, 2**18))).to(DEVICE)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_within_half_a_unit_in_the_last_place_or_1e_4(name, dtype):
    from probes import activation_probe

    from fusewright.ops.common.activations import Activation
    from fusewright.runtime.launch import Launch
    from fusewright.runtime.target import target_of

    x = every_value(dtype)
    values, derivatives = torch.full_like(x, torch.nan), torch.full_like(x, torch.nan)
    activation = Activation.of(name, dtype, target_of(DEVICE))
    Launch(activation_probe, (len(x) // 4096,), DEVICE, ACTIVATION=activation)(x, values, derivatives)

    exact_x = x.double().requires_grad_()
    exact = ACTIVATIONS[name](exact_x)
    half_ulp = exact.detach().abs().log2().floor().exp2() * torch.finfo(dtype).eps / 2
    assert ((values - exact).abs() <= half_ulp.clamp(min=1e-4)).all()
    (exact_derivatives,) = torch.autograd.grad(exact.sum(), exact_x)
    assert (derivatives - exact_derivatives)[x.abs() < 1e12].abs().max() < 2.5e-4
