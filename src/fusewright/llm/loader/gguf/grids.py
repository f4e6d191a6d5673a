"""ggml's IQ1, IQ2 and IQ3 types, which code four or eight weights as one point of a grid.

Our kernels decode a weight at a time, so each gets a code of its own: which of the grid's few magnitudes it
has, and in the top bit its sign. That takes more memory, and changes no value.

Each function takes `[rows, super-blocks, bytes]`, and returns the codes, integer scales and float16 factors.
"""

from functools import cache

import gguf
import torch
from torch import Tensor

from fusewright.llm.loader.bits import reinterpret, unpack_bits

Parts = tuple[Tensor, Tensor, Tensor]


@cache
def _grid(ggml_type: str) -> Tensor:
    """`[points, 4 or 8]`: the rank of each coordinate among the grid's values."""
    quant = getattr(gguf.quants, ggml_type)
    quant.init_grid()
    return torch.from_numpy(quant.grid[0, 0]).unique(return_inverse=True)[1].byte()


def _parts(ggml_type: str, points: Tensor, signs: Tensor, scales: Tensor, factor: Tensor) -> Parts:
    """`signs` has a byte for every eight weights, and a stored scale s stands for 2s + 1."""
    grid = _grid(ggml_type).to(points.device)
    sign_bit = 3 if ggml_type.startswith("IQ3") else 2
    ranks = grid.index_select(0, points.flatten().int()).view(len(points), -1)
    codes = ranks | unpack_bits(signs.flatten(1).byte(), 1) << sign_bit
    return codes, (2 * scales + 1).byte(), reinterpret(factor, torch.float16).expand(-1, -1, 2)


def _fields(words: Tensor, bits: int) -> Tensor:
    """The lowest four fields of each word."""
    return torch.stack([words >> i * bits & 2**bits - 1 for i in range(4)], 3).flatten(2)


def _with_parity(signs: Tensor) -> Tensor:
    """Only seven signs are stored, since an even number of the eight are negative."""
    return torch.tensor([i | i.bit_count() % 2 << 7 for i in range(128)], device=signs.device)[signs.int()]


def iq2_xxs(raw: Tensor) -> Parts:
    points, words = raw[..., 2:].unflatten(2, (8, 2, 4)).unbind(3)
    words = reinterpret(words.flatten(2), torch.int32)
    return _parts("IQ2_XXS", points, _with_parity(_fields(words, 7)), words >> 28 & 15, raw[..., :2])


def iq3_xxs(raw: Tensor) -> Parts:
    words = reinterpret(raw[..., 66:], torch.int32)
    return _parts("IQ3_XXS", raw[..., 2:66], _with_parity(_fields(words, 7)), words >> 28 & 15, raw[..., :2])


def iq2_xs(raw: Tensor) -> Parts:
    words, scales = reinterpret(raw[..., 2:66], torch.int16), unpack_bits(raw[..., 66:], 4)
    return _parts("IQ2_XS", words & 511, _with_parity(words >> 9 & 127), scales, raw[..., :2])


def iq2_s(raw: Tensor) -> Parts:
    factor, low, signs, high, scales = raw.split((2, 32, 32, 8, 8), 2)
    return _parts("IQ2_S", low | unpack_bits(high, 2).int() << 8, signs, unpack_bits(scales, 4), factor)


def iq3_s(raw: Tensor) -> Parts:
    factor, low, high, signs, scales = raw.split((2, 64, 8, 32, 4), 2)
    return _parts("IQ3_S", low | unpack_bits(high, 1).int() << 8, signs, unpack_bits(scales, 4), factor)


def iq1_s(raw: Tensor) -> Parts:
    """In the IQ1 types the sign is that of a shift by 1/8, which several weights share."""
    words = reinterpret(raw[..., 34:], torch.int16)
    signs = (words >> 15).repeat_interleave(4, 2)
    return _parts("IQ1_S", raw[..., 2:34] | _fields(words, 3) << 8, signs, words >> 12 & 7, raw[..., :2])


def iq1_m(raw: Tensor) -> Parts:
    low, high, words = raw[..., :32], unpack_bits(raw[..., 32:48], 4), reinterpret(raw[..., 48:], torch.int16)
    nibbles = raw[..., 49::2] >> 4  # the factor is spread over the top of the four words
    factor = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    return _parts("IQ1_M", low | (high & 7).int() << 8, (high >> 3) * 255, _fields(words, 3), factor)
