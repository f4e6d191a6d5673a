"""A fixed list of launches, replayed as a CUDA graph."""

import contextlib
from collections.abc import Callable, Sequence

from fusewright.runtime import cuda_driver
from fusewright.runtime.launch import DeferredLaunch


class LaunchGraph:
    """It is launched kernel by kernel until it has been captured, and always on a CPU."""

    def __init__(self, launches: Sequence[DeferredLaunch], can_capture: bool) -> None:
        self.launches, self._can_capture = launches, can_capture
        self._replay: Callable[[], None] | None = None

    def run(self) -> None:
        if self._replay is not None:
            self._replay()
            return
        self._launch_all()
        if self._can_capture:  # now that the launches are direct, it takes about a millisecond
            # If another thread synchronises the device meanwhile, the next step tries again.
            with contextlib.suppress(RuntimeError):
                self._replay = cuda_driver.capture(self._launch_all)

    def _launch_all(self) -> None:
        for launch, tensors in self.launches:
            launch(*tensors)
