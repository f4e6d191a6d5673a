"""What the packed formats hold: ggml's types against the `gguf` package, and `quantize`'s rounding."""

import math

import gguf
import numpy as np
import pytest
import torch
from support import DEVICE, GPU

import fusewright as fw
from fusewright.llm.loader.gguf.blocks import QUANT_TYPES, WIDENED_TYPES, repack
from fusewright.ops.quantized_linear import reference
from fusewright.runtime.spec import Random

GGML_TYPES = [kind for kind in QUANT_TYPES if kind != "Q1_0"]  # which only llama.cpp itself reads


def random_ggml(kind, rows, columns):
    """Random bytes, but for any that would make a scale huge or not a number. Also the matrix they are."""
    ggml_type, generator = gguf.GGMLQuantizationType[kind], torch.Generator().manual_seed(0)
    size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    count = rows * columns // size
    blocks = torch.randint(256, (8 * count, block_bytes), dtype=torch.uint8, generator=generator)
    with np.errstate(all="ignore"):
        values = torch.from_numpy(gguf.dequantize(blocks.numpy(), ggml_type))
    kept = (values.abs().amax(1) < 100).nonzero()[:count, 0]
    return blocks[kept].view(rows, -1), values[kept].view(rows, columns).to(DEVICE)


@pytest.mark.parametrize("kind", GGML_TYPES)
def test_ggml_values_are_kept_exactly_in_little_more_memory(kind, path):
    raw, theirs = random_ggml(kind, 5, 2048)
    ours = repack(kind, raw, 2048, DEVICE)
    assert torch.equal(fw.dequantize(ours), theirs)
    assert ours.nbytes < (2.2 if kind in WIDENED_TYPES else 1.06) * raw.nbytes


@pytest.mark.parametrize("kind", GGML_TYPES)
def test_reordering_blocks_only_rounds_nested_scales_to_float16(kind, path):
    raw, theirs = random_ggml(kind, 3, 512)
    rows, blocks = torch.tensor([2, 0, 1]), torch.arange(16) * 5 % 16
    ours = fw.dequantize(repack(kind, raw, 512, DEVICE, rows, blocks)).view(3, 16, 32)
    theirs = theirs.view(3, 16, 32)[rows][:, blocks]
    tolerance = theirs.abs().amax(2, keepdim=True) * 2**-9 + 2**-17 if QUANT_TYPES[kind].format.nested else 0
    assert ((ours - theirs).abs() <= tolerance).all()


def rows_of_all_sizes():
    weight = Random(torch.float32, DEVICE)(5, 150)
    weight *= torch.tensor([[1], [1e-3], [300], [0], [0]], device=DEVICE)
    weight[3] = -0.25
    weight[0, -3:] += 5  # the last group is short
    return weight


@pytest.mark.parametrize(("format", "levels"), [("int8", 255), ("int4", 15)])
@pytest.mark.parametrize("group_size", [16, 48, 64, 256] if GPU else [48, 64])
def test_no_weight_moves_by_more_than_half_a_step(format, levels, group_size, path):
    weight = rows_of_all_sizes()
    quantized = fw.quantize(weight.T.contiguous().T.requires_grad_(), format, group_size=group_size)
    back = fw.dequantize(quantized)
    assert quantized.shape == back.shape == weight.shape and torch.equal(back[3:], weight[3:])
    for got, want in zip(back.split(group_size, 1), weight.split(group_size, 1), strict=True):
        step = (want.amax(1) - want.amin(1) + want.abs().amax(1) / 1024) / levels + 2**-24
        assert ((got - want).abs().amax(1) <= 0.501 * step).all()
    assert torch.equal(fw.dequantize(quantized, torch.float16), back.half())


def test_int4_searches_its_ranges_within_half_the_stored_scale():
    groups = Random(torch.float32, DEVICE)(2000, 64)
    quantized = fw.quantize(groups, "int4")
    error = reference.to_float32(quantized.data, 64, quantized.format) - groups
    scales = reference.unpack_qparams(quantized.data, 64, quantized.format)[..., 0]
    assert (error.abs() <= 0.50001 * scales).all()
    low, high = groups.aminmax(dim=1, keepdim=True)
    steps = (groups - low) / (step := (high - low) / 15)
    assert error.square().sum() < 0.86 * ((steps - steps.round()) * step).square().sum()


@pytest.mark.parametrize("group_size", [48, 64, 160])
def test_fp8_keeps_four_significant_bits(group_size, path):
    weight = rows_of_all_sizes() * 1e4  # beyond float16's range
    back = fw.dequantize(fw.quantize(weight, "fp8", group_size=group_size))
    for got, want in zip(back.split(group_size, 1), weight.split(group_size, 1), strict=True):
        scale = want.abs().amax(1, keepdim=True) / 448
        assert ((got - want).abs() <= 1.001 * torch.maximum(want.abs() / 16, scale / 1024)).all()
    assert not torch.equal(back, weight)
    weight[1, 7] = math.inf
    with pytest.raises(ValueError, match="weight must be finite"):
        fw.quantize(weight, "fp8")
