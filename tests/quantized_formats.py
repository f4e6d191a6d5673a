"""A random weight in every kind of format that a loader can produce."""

import torch

from fusewright.ops.quantized_linear import QuantizedWeight, reference
from fusewright.ops.quantized_linear.format import BLOCK_SIZE, SUPER_BLOCK_SIZE, Format
from fusewright.runtime.layout import cdiv

ROW = 0  # as a group: one scale for the whole row
FORMATS = {
    "int4": Format(4, 64, offsets=True),
    "int8": Format(8, 64, offsets=True),
    "int4-16": Format(4, 16, offsets=True),
    "Q8_0": Format(8, 32, zero=128),
    "Q4_0": Format(4, 32, zero=8),
    "Q5_0": Format(5, 32, zero=16),
    "Q5_1": Format(5, 32, offsets=True),
    "Q2_K": Format(2, 16, offsets=True, nested=4),
    "Q3_K": Format(3, 16, zero=4, nested=8),
    "Q4_K": Format(4, 32, offsets=True, nested=8),
    "Q6_K": Format(6, 16, zero=32, nested=8),
    "Q6_K-reordered": Format(6, 16, zero=32),
    "IQ4_NL": Format(4, 32, values="iq4"),
    "IQ4_XS": Format(4, 32, nested=8, values="iq4"),
    "IQ2_XS": Format(3, 16, nested=8, values="iq2"),
    "MXFP4": Format(4, 32, values="e2m1", scale_type="e8m0"),
    "NVFP4": Format(4, 16, values="e2m1", scale_type="float32"),
    "TQ2_0": Format(2, 256, zero=1),
    "fp8": Format(8, ROW, values="e4m3", scale_type="float32"),
    "fp8-block": Format(8, 128, values="e4m3", scale_type="float32"),
    "awq": Format(4, 128, zero_points=True),
    "awq-16": Format(4, 16, scale_type="bfloat16", zero_points=True),
    "w4a16": Format(4, 128, zero=8, scale_type="bfloat16"),
    "w8a16": Format(8, ROW, zero=128),
    "w8a16-asymmetric": Format(8, 32, scale_type="float32", zero_points=True),
}


def random_weight(name, N, K, device="cpu", seed=0):
    """Its values are of the order of 1 / √K. A nested format needs K to be a multiple of 256."""
    padded, generator = cdiv(K, BLOCK_SIZE) * BLOCK_SIZE, torch.Generator().manual_seed(seed)
    format = FORMATS[name]._replace(group=FORMATS[name].group or padded)
    groups, supers = cdiv(padded, format.group), K // SUPER_BLOCK_SIZE

    def integers(low, high, *shape):
        return torch.randint(low, high, (N, *shape), generator=generator)

    codes = integers(0, 2**format.bits, K).byte()
    if format.values == "e4m3":
        codes[codes & 127 == 127] = 0  # NaN
    spread = reference.code_values(codes, format).std() * K**0.5
    scales = torch.rand(N, supers if format.nested else groups, 2, generator=generator).add(0.5) / spread
    scales[..., 1] *= -(2**format.bits) / 2
    if format.nested:
        entries = integers(-128, 128, groups, format.entry_bytes).to(torch.int8)
        parts = entries, (scales / 2 ** (format.nested - 1)).half()
    elif format.scale_type == "e8m0":
        parts = ((scales[..., :1].log2() + 127).byte(),)
    else:
        if format.zero_points:
            scales[..., 1] = integers(0, 2**format.bits + 1, groups)
        parts = (scales[..., : format.entry_size].to(reference.SCALE_DTYPES[format.scale_type]),)
    return QuantizedWeight(reference.pack(format, codes, *parts).to(device), K, format)
