"""The watch over the interpreter catches faults that are put there."""

import gc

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


@pytest.mark.parametrize("aged", [False, True])
def test_a_table_admits_the_tensors_that_it_names_now_and_no_others(aged):
    from probes import table_probe

    from fusewright.runtime.launch import Launch

    def read(address, read_from=0):
        out = torch.zeros(8)
        Launch(table_probe, (1,), DEVICE, read_from=read_from)(torch.tensor([address]), out)
        return out

    memory = torch.arange(32.0)
    first, second = memory[8:16], memory[16:24]
    if aged:
        gc.collect()
    assert torch.equal(read(second.data_ptr()), second) and torch.equal(read(first.data_ptr()), first)
    for read_from in (1, 8):  # past its end, and wholly in what an earlier table named
        with pytest.raises(Exception, match="leaves its tensors"):
            read(first.data_ptr(), read_from)
    address = first.data_ptr()
    del first
    gc.collect()  # a traceback may hold it
    with pytest.raises(Exception, match="leaves its tensors"):
        read(address)
