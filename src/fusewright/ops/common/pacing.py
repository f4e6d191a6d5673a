"""Pacing of the weight loads that a PDL kernel issues before its wait.

The programs that start early would all load at once. Memory serves requests in order, so the few loads of the
kernel that is still running would queue behind megabytes, for microseconds each. Staggered at about the speed
of DRAM, the early loads keep it as busy, and the queues stay short.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusewright.runtime.language import Constants, spin_wait


class Pacing(NamedTuple):
    num_programs: int = 0  # that wait; later ones start only as these end
    cycles: int = 0  # from one program's loads to the next's


NO_PACING = Pacing()


@triton.jit
def wait_for_turn(PACING: Constants) -> None:
    if PACING.num_programs > 0:
        if tl.program_id(0) < PACING.num_programs:
            spin_wait(tl.program_id(0) * PACING.cycles)
