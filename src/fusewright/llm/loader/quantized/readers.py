"""The tensors of one quantised module, in each maker's layout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewright.llm.loader.bits import reinterpret, unpack_bits
from fusewright.llm.loader.quantized.config import QuantConfig
from fusewright.llm.loader.quantized.matrix import SCALE_TYPES, StoredMatrix
from fusewright.runtime.layout import cdiv

_FLOAT_SCALES = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class Module:
    name: str
    state: dict[str, Any]

    def get(self, key: str) -> Tensor | None:
        return self.state.get(f"{self.name}.{key}")

    def missing(self, key: str, needed_by: str) -> ValueError:
        return ValueError(f"the checkpoint is missing {self.name}.{key}, which {needed_by} needs")

    def take(self, key: str, *dtypes: torch.dtype, shape: tuple[int | None, ...] | None = None) -> Tensor:
        """Removes the tensor from the state. None in `shape` is any size but 0."""
        if (tensor := self.state.pop(name := f"{self.name}.{key}", None)) is None:
            raise self.missing(key, "that quantised module")
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
        if shape is not None and not (
            tensor.ndim == len(shape)
            and all(got == want if want else got for got, want in zip(tensor.shape, shape, strict=True))
        ):
            wanted = ", ".join(str(size or "any") for size in shape)
            raise ValueError(f"{name} must have shape [{wanted}], got {list(tensor.shape)}")
        return tensor


def reader_of(module: Module, config: QuantConfig) -> Callable[[Module, QuantConfig], StoredMatrix] | None:
    """None for a module that was left unquantised."""
    if config.method in ("gptq", "awq"):
        read = _gptq if config.method == "gptq" else _awq
        return None if module.get("qweight") is None else read
    if (packed := module.get("weight_packed")) is not None:
        return _packed_fp4 if packed.dtype == torch.uint8 else _packed_integers
    weight = module.get("weight")
    return _bytes if weight is not None and weight.dtype.itemsize == 1 else None


def _gptq(module: Module, config: QuantConfig) -> StoredMatrix:
    """A word of `qweight[K / n, N]` has n inputs, and one of `qzeros[groups, N / n]` n outputs."""
    scales = module.take("scales", *_FLOAT_SCALES, shape=(None, None)).T
    N, groups = scales.shape
    words = module.take("qweight", torch.int32, shape=(None, N))
    zeros = module.take("qzeros", torch.int32, shape=(groups, None))
    bits = _bits(module, config, N, zeros.shape[1])
    if config.zeros_minus_one:  # subtracted from whole words, so a zero point of 0 borrowed from the next
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    shape = N, len(words) * 32 // bits

    def codes(device: torch.device) -> Tensor:
        return _unpack_words(words.to(device).T, bits)

    block = _block(module, config, shape, scales)
    zero_points = _shared(_unpack_words(zeros, bits)[:, :N].T, bits)
    g_idx = _group_index(module, "g_idx", shape[1], block[1], is_required=bits in config.act_order_bits)
    return StoredMatrix(module.name, shape, bits, "int", codes, scales, block, zero_points, g_idx)


def _awq(module: Module, config: QuantConfig) -> StoredMatrix:
    """A word of `qweight[K, N / n]` or `qzeros[groups, N / n]` has n outputs, the even ones first."""
    scales = module.take("scales", *_FLOAT_SCALES, shape=(None, None)).T
    words = module.take("qweight", torch.int32, shape=(None, None))
    zeros = module.take("qzeros", torch.int32, shape=(scales.shape[1], words.shape[1]))
    shape, bits = (len(scales), len(words)), _bits(module, config, len(scales), words.shape[1])

    def unpack(words: Tensor) -> Tensor:
        fields = _unpack_words(words, bits)
        if not (bits == 8 and config.by_gptqmodel):  # which keeps 8-bit outputs in order
            fields = fields.unflatten(1, (-1, 2, 16 // bits)).transpose(2, 3).flatten(1)
        return fields[:, : shape[0]].T

    block, zero_points = _block(module, config, shape, scales), _shared(unpack(zeros), bits)
    return StoredMatrix(
        module.name, shape, bits, "int", lambda device: unpack(words.to(device)), scales, block, zero_points
    )


def _packed_integers(module: Module, config: QuantConfig) -> StoredMatrix:
    """compressed-tensors: a word of `weight_packed[N, K / n]` has n inputs, each raised by half its range."""
    N, K = module.take("weight_shape", torch.int64, torch.int32, shape=(2,)).tolist()
    words = module.take("weight_packed", torch.int32, shape=(N, None))
    bits = _bits(module, config, K, words.shape[1])
    return _with_scales(
        module, config, (N, K), bits, "int", lambda device: _unpack_words(words.to(device), bits)[:, :K]
    )


def _packed_fp4(module: Module, config: QuantConfig) -> StoredMatrix:
    """MXFP4 and NVFP4: a byte has two inputs."""
    pairs = module.take("weight_packed", torch.uint8, shape=(None, None))
    shape = len(pairs), 2 * pairs.shape[1]
    return _with_scales(module, config, shape, 4, "e2m1", lambda device: unpack_bits(pairs.to(device), 4))


def _bytes(module: Module, config: QuantConfig) -> StoredMatrix:
    weight = module.take("weight", torch.float8_e4m3fn, torch.int8, shape=(None, None))
    values = "int" if weight.dtype == torch.int8 else "e4m3"

    def codes(device: torch.device) -> Tensor:
        raw = weight.view(torch.uint8).to(device)
        if values == "e4m3" and (raw & 127).max() == 127:
            raise ValueError(f"weight {module.name}.weight holds NaN")
        return raw ^ 128 if values == "int" else raw

    return _with_scales(module, config, (len(weight), weight.shape[1]), 8, values, codes)


def _with_scales(
    module: Module, config: QuantConfig, shape: tuple[int, int], bits: int, values: str,
    codes: Callable[[torch.device], Tensor],
) -> StoredMatrix:  # fmt: skip
    """The scales of FP8 checkpoints and of compressed-tensors, which lie as the weights do."""
    if module.get("weight_global_scale") is not None:  # NVFP4
        divisor = module.take("weight_global_scale", torch.float32, shape=(1,))
        scales = module.take("weight_scale", torch.float8_e4m3fn).float() / divisor
    else:
        # Whatever its name suggests, `weight_scale_inv` multiplies too.
        is_inv = config.method == "fp8" and module.get("weight_scale") is None
        dtypes = _FLOAT_SCALES if values == "int" else (*SCALE_TYPES, torch.uint8)
        scales = module.take("weight_scale_inv" if is_inv else "weight_scale", *dtypes)
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales
    block = _block(module, config, shape, scales)
    zeros = _zero_points(module, config, scales, bits) if values == "int" else 0
    module.state.pop(f"{module.name}.weight_zero_point", None)  # a float format's are all 0
    g_idx = _group_index(
        module, "weight_g_idx", shape[1], block[1], is_required=bits in config.act_order_bits
    )
    return StoredMatrix(module.name, shape, bits, values, codes, scales, block, zeros, g_idx)


def _zero_points(module: Module, config: QuantConfig, scales: Tensor, bits: int) -> Tensor | int:
    """compressed-tensors': none, signed bytes, or packed like its weights but down the rows."""
    middle, (rows, groups) = 2 ** (bits - 1), scales.shape
    if (stored := module.get("weight_zero_point")) is None:
        if bits in config.asymmetric_bits:
            raise module.missing("weight_zero_point", "an asymmetric scheme")
        return middle
    if stored.dtype == torch.int32:
        words = module.take("weight_zero_point", torch.int32, shape=(cdiv(rows * bits, 32), groups))
        return _shared(_unpack_words(words.T, bits)[:, :rows].T, bits)
    shape = None if stored.numel() == rows * groups else (rows, groups)
    signed = module.take("weight_zero_point", torch.int8, shape=shape)
    return _shared(signed.reshape(rows, groups).short() + middle, bits)


def _unpack_words(words: Tensor, bits: int) -> Tensor:
    raw = reinterpret(words, torch.uint8)
    return raw if bits == 8 else unpack_bits(raw, bits)


def _shared(zeros: Tensor, bits: int) -> Tensor | int:
    """Symmetric groups all have the middle code as their zero point, which then takes no memory."""
    return middle if (zeros == (middle := 2 ** (bits - 1))).all() else zeros


def _bits(module: Module, config: QuantConfig, count: int, words: int) -> int:
    for bits in config.bits:
        if cdiv(count * bits, 32) == words:
            return bits
    raise ValueError(
        f"{module.name} packs {count} values in {words} words, but the quantization_config's bits are"
        f" {sorted({*config.bits})}"
    )


def _block(module: Module, config: QuantConfig, shape: tuple[int, int], scales: Tensor) -> tuple[int, int]:
    """The rows and columns that share a scale: one of the config's blocks, a row, or the whole matrix."""
    for height, width in (*config.blocks, (1, shape[1]), shape):
        if scales.shape == (cdiv(shape[0], height), cdiv(shape[1], width)):
            return height, width
    raise ValueError(
        f"{module.name} has {list(scales.shape)} scales for {list(shape)} weights, which fits no group or"
        " block size of the quantization_config"
    )


def _group_index(
    module: Module, key: str, columns: int, group_size: int, *, is_required: bool
) -> Tensor | None:
    """None if the groups are in order, as they are without act-order."""
    if module.get(key) is None:
        if is_required and group_size < columns:
            raise module.missing(key, "act-order (desc_act or actorder)")
        return None
    index = module.take(key, torch.int32, torch.int64, shape=(columns,)).long()
    if torch.equal(index, torch.arange(columns, device=index.device) // group_size) or (index == -1).all():
        return None  # compressed-tensors fills an unused one with -1
    if index.min() < 0 or index.max() >= cdiv(columns, group_size):
        raise ValueError(
            f"{module.name}.{key} must hold numbers of groups, from 0 to {cdiv(columns, group_size) - 1}"
        )
    return index
