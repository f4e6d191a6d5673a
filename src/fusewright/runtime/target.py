"""What launch settings need to know about a GPU."""

import functools
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Target:
    name: str
    num_sms: int
    shared_memory: int  # bytes that one block may use
    supports_pdl: bool = False  # a kernel may start before the one ahead of it has ended

    @property
    def has_large_smem(self) -> bool:
        """Whether it has the shared memory of the H100, on which the largest tiles were measured."""
        return self.shared_memory >= 227 * 1024

    @property
    def is_nvidia(self) -> bool:
        return self.name.startswith("sm_")

    @property
    def float32_precision(self) -> str:
        """Its quickest kind of product with float32 accuracy."""
        return "tf32x3" if self.is_nvidia else "ieee"


# The interpreter runs blocks one after another, so it poses as a very small card.
INTERPRETER = Target("interpreter", num_sms=4, shared_memory=100 * 1024)


@functools.cache
def target_of(device: torch.device) -> Target:
    if device.type != "cuda":
        return INTERPRETER
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target(card.gcnArchName.split(":")[0], card.multi_processor_count, 64 * 1024)
    return Target(
        f"sm_{card.major}{card.minor}",
        card.multi_processor_count,
        card.shared_memory_per_block_optin,
        supports_pdl=card.major >= 9,
    )
