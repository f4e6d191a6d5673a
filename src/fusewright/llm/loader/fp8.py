"""Checkpoints that are published in FP8. Their weights are widened to bfloat16 while loading."""

from typing import Any

import torch
from torch import Tensor

from fusewright.llm.loader import memory
from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv


def fp8_settings(config: dict[str, Any]) -> dict[str, Any] | None:
    settings = config.get("quantization_config")
    if not isinstance(settings, dict) or settings.get("quant_method") != "fp8":
        return None
    block = settings.get("weight_block_size") or [1, 1]
    if not (isinstance(block, list) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)):
        Checks("config").fail("weight_block_size", "be two positive integers, or null", block)
    return settings


def dequantize_fp8(tensors: dict[str, Tensor], settings: dict[str, Any]) -> dict[str, Tensor]:
    """A matrix has one scale, or one for each block. Activations stay unquantised, so theirs are dropped."""
    packed = {name: t for name, t in tensors.items() if t.dtype == torch.float8_e4m3fn and t.ndim == 2}
    memory.require(
        2 * sum(t.numel() for t in packed.values()), torch.device("cpu"), "the widened FP8 weights"
    )
    plain = {name: t for name, t in tensors.items() if not name.endswith(("_scale_inv", ".activation_scale"))}
    for name, weight in packed.items():
        if (scales := tensors.get(f"{name}_scale_inv")) is None or not scales.is_floating_point():
            raise ValueError(f"the FP8 weight {name} needs floating-point scales in {name}_scale_inv")
        rows, columns = weight.shape
        height, width = settings.get("weight_block_size") or weight.shape
        scales = scales.float().reshape(1, 1) if scales.numel() == 1 else scales.float()
        Checks("load").shape(f"{name}_scale_inv", scales.shape, (cdiv(rows, height), cdiv(columns, width)))
        scales = scales[torch.arange(rows) // height][:, torch.arange(columns) // width]
        plain[name] = weight.float().mul_(scales).bfloat16()
    return plain
