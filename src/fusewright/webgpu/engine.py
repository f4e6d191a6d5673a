"""The public engine: a `Core`, with the functions of `ops/` as its methods."""

from fusewright.webgpu.core import Core
from fusewright.webgpu.ops import (
    conv,
    data,
    elementwise,
    embeddings,
    flash_attention,
    gemm,
    linear,
    losses,
    optim,
    quantized,
    rotary,
    rowwise,
    selection,
)


class ComputeEngine(Core):
    """Tensors and kernels on one WebGPU adapter. Threads may share an engine.

    Methods check their arguments, queue their work and return at once; only reading a tensor waits.
    Float inputs may be float32, float16 or bfloat16. Sums and results are float32.

    Args:
        adapter: part of an adapter's name. By default `FUSEWRIGHT_WEBGPU_ADAPTER`, or else the best one.
        baseline: use no optional feature, and only WebGPU's default limits.
    """

    # Each function takes the core as its first argument, so it binds as a method.
    tensor = data.tensor
    upload = data.upload
    write = data.write
    zeros = data.zeros
    copy = data.copy

    add = elementwise.add
    add_backward = elementwise.add_backward
    sub = elementwise.sub
    sub_backward = elementwise.sub_backward
    mul = elementwise.mul
    mul_backward = elementwise.mul_backward
    relu = elementwise.relu
    relu_backward = elementwise.relu_backward
    silu = elementwise.silu
    silu_backward = elementwise.silu_backward
    swiglu = elementwise.swiglu
    swiglu_backward = elementwise.swiglu_backward

    matmul = linear.matmul
    matmul_backward = linear.matmul_backward
    qkv_projection = linear.qkv_projection
    gate_up_swiglu = linear.gate_up_swiglu
    linear_gelu = linear.linear_gelu
    project = gemm.project
    conv1d = conv.conv1d

    embedding = embeddings.embedding
    embedding_backward = embeddings.embedding_backward
    look_up = embeddings.look_up

    rms_norm = rowwise.rms_norm
    rms_norm_backward = rowwise.rms_norm_backward
    add_rms_norm = rowwise.add_rms_norm
    add_rms_norm_backward = rowwise.add_rms_norm_backward
    softmax = rowwise.softmax
    softmax_backward = rowwise.softmax_backward
    top_k = selection.top_k

    rope = rotary.rope
    rope_backward = rotary.rope_backward
    attention = flash_attention.attention
    attention_backward = flash_attention.attention_backward
    attend = flash_attention.attend

    mse_loss = losses.mse_loss
    mse_loss_backward = losses.mse_loss_backward
    cross_entropy = losses.cross_entropy
    cross_entropy_backward = losses.cross_entropy_backward

    dequantize_u8 = quantized.dequantize_u8
    affine_dequantize = quantized.affine_dequantize

    sgd_update = optim.sgd_update
    adamw_update = optim.adamw_update
    grad_norm = optim.grad_norm
    clip_grad_norm = optim.clip_grad_norm
    grad_accumulate = optim.grad_accumulate
    grad_scale = optim.grad_scale

    def __repr__(self) -> str:
        return f"ComputeEngine({self.adapter})"
