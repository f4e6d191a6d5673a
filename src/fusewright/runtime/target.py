"""The properties of a GPU that launch configs depend on."""

import functools
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Target:
    name: str
    num_sms: int
    shared_memory: int  # bytes that one CTA may use
    supports_pdl: bool = False  # programmatic dependent launch

    @property
    def has_large_smem(self) -> bool:
        """Whether it has the shared memory of the H100, on which the largest tiles were measured."""
        return self.shared_memory >= 227 * 1024

    @property
    def has_tensor_memory(self) -> bool:
        """Whether it is like the B200, whose large MMAs accumulate in 512 columns of tensor memory."""
        return self.name.startswith(("sm_10", "sm_11"))

    @property
    def is_nvidia(self) -> bool:
        return self.name.startswith("sm_")

    @property
    def float32_precision(self) -> str:
        """The fastest `input_precision` of `tl.dot` that has float32 accuracy."""
        return "tf32x3" if self.is_nvidia else "ieee"


# The interpreter runs programs one after another, so it poses as a very small GPU.
INTERPRETER = Target("interpreter", num_sms=4, shared_memory=100 * 1024)


@functools.cache
def target_of(device: torch.device) -> Target:
    if device.type != "cuda":
        return INTERPRETER
    gpu: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target(gpu.gcnArchName.split(":")[0], gpu.multi_processor_count, 64 * 1024)
    return Target(
        f"sm_{gpu.major}{gpu.minor}",
        gpu.multi_processor_count,
        gpu.shared_memory_per_block_optin,
        supports_pdl=gpu.major >= 9,
    )


class TileTooLargeError(RuntimeError):
    """A kernel needs more shared memory or threads than the GPU has. Under `auto`, ops then fall back."""
