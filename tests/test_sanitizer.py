"""The watch over the interpreter catches faults that are put there."""

import pytest
import torch
from support import DEVICE, GPU

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(GPU, reason="watches the interpreter")]


def copy(source, out, read_from=0, write_from=0, write_step=8):
    from probes import copy_probe

    from fusewright.runtime.launch import Launch

    places = {"read_from": read_from, "write_from": write_from, "write_step": write_step}
    Launch(copy_probe, (2,), DEVICE, **places)(source, out)


def test_sound_launches_pass():
    source, out = torch.arange(16.0), torch.zeros(16)
    copy(source, out)
    copy(out, out)
    assert torch.equal(source, out)


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        ({"read_from": 1}, "leaves its tensors"),
        ({"read_from": -1}, "leaves its tensors"),
        ({"write_from": 1}, "leaves its tensors"),
        ({"write_step": 7}, "writes what another block writes"),
    ],
)
def test_a_stray_access(mistake, fault):
    memory = torch.zeros(64)
    with pytest.raises(Exception, match=fault):
        copy(memory[8:24], memory[40:56], **mistake)


def test_a_read_that_depends_on_the_order_of_blocks():
    memory = torch.zeros(17)
    with pytest.raises(Exception, match="reads what another block writes"):
        copy(memory, memory, read_from=1)
