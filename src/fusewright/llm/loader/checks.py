"""Whether a checkpoint has the tensor that the spec calls for."""

from typing import Any

from torch import Tensor

from fusewright.llm.loader.checkpoint import StateDict
from fusewright.runtime.checks import FLOAT_DTYPES


def checked(tensors: StateDict, name: str, shape: tuple[int, ...]) -> Any:
    if name not in tensors:
        if packed := [
            key for key in (name.replace(".weight", ".qweight"), f"{name}_packed") if key in tensors
        ]:
            raise ValueError(f"{packed[0]} is quantised, but no quantization_config in config.json says how")
        raise ValueError(f"the checkpoint is missing the weight {name}")
    tensor = tensors[name]
    if tensor.shape != shape:
        raise ValueError(f"weight {name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if not isinstance(tensor, Tensor):
        return tensor
    if tensor.dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"weight {name} is {tensor.dtype}, but no quantization_config says how it is quantised"
        )
    if tensor.is_meta:
        raise ValueError(f"weight {name} has no values: it is offloaded or on the meta device")
    return tensor
