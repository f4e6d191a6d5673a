"""Quantised safetensors checkpoints: FP8, AWQ, GPTQ, compressed-tensors and MXFP4.

Activations stay unquantised.
"""

import re
import warnings
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fusewright.llm.loader import memory
from fusewright.llm.loader.checkpoint import StateDict
from fusewright.llm.loader.quantized.config import QuantConfig
from fusewright.llm.loader.quantized.readers import Module, reader_of

# Only kernels that also quantise the activations or the KV cache need these.
_ACTIVATION_PARAMS = (
    *(f"{part}_{kind}" for part in ("input", "output", "q", "k", "v") for kind in ("scale", "zero_point")),
    *("activation_scale", "input_global_scale", "kv_scale"),
)
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)_?(\w*)")
# What gpt-oss and transformers' FP8 call the parts of stacked experts, and what one module would.
_STACKED_PARTS = {
    "": "weight",
    "blocks": "weight_packed",
    "scales": "weight_scale",
    "scale_inv": "weight_scale_inv",
    "activation_scale": "activation_scale",
}


def state_dict(tensors: Mapping[str, Tensor], config: QuantConfig, expected: Container[str]) -> StateDict:
    """With each quantised module's tensors turned into its `weight`. `expected` names the model's weights.

    The tensors say which modules are quantised and how, so the config's patterns need no matching.
    """
    state: dict[str, Any] = {
        name: tensor
        for name, tensor in _unstacked(tensors)
        if name.rpartition(".")[2] not in _ACTIVATION_PARAMS
    }
    matrices = {}
    for prefix in dict.fromkeys(name.rpartition(".")[0] for name in state):
        if read := reader_of(module := Module(prefix, state), config):
            matrices[f"{prefix}.weight"] = read(module, config)
            if (bias := f"{prefix}.bias") in state and bias not in expected and not state[bias].any():
                del state[bias]  # AutoGPTQ gives every layer one
    if irregular := [matrix for matrix in matrices.values() if matrix.group is None]:
        size = sum(2 * rows * columns for rows, columns in (matrix.shape for matrix in irregular))
        memory.require(size, torch.device("cpu"), "the widened weights")
        can_quantize = all(matrix.group is None or matrix.values == "e4m3" for matrix in matrices.values())
        advice = "; quantize= packs them again" if can_quantize else ""
        warnings.warn(
            f"{len(irregular)} matrices, such as {irregular[0].name}, are widened to 16 bits"
            f" ({size / 2**20:,.1f} MiB), since {irregular[0].irregularity}{advice}",
            stacklevel=2,
        )
    return state | {name: matrix.to_weight() for name, matrix in matrices.items()}


def _unstacked(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """With a quantised stack of experts as views, one module for each."""
    for name, tensor in tensors.items():
        match = _STACKED.fullmatch(name)
        if match and tensor.ndim and match[3] in _STACKED_PARTS and (match[3] or tensor.itemsize == 1):
            for index, part in enumerate(tensor.flatten(2) if tensor.ndim > 3 else tensor):
                yield f"{match[1]}.{index}.{match[2]}.{_STACKED_PARTS[match[3]]}", part
        else:
            yield name, tensor
