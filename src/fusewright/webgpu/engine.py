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
    sums,
)
from fusewright.webgpu.tape import tape, taped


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
    copy = taped(data.copy)
    permuted = taped(Core.permuted)
    tape = tape

    add = taped(elementwise.add)
    add_backward = taped(elementwise.add_backward)
    sub = taped(elementwise.sub)
    sub_backward = taped(elementwise.sub_backward)
    mul = taped(elementwise.mul)
    mul_backward = taped(elementwise.mul_backward)
    relu = taped(elementwise.relu)
    relu_backward = taped(elementwise.relu_backward)
    silu = taped(elementwise.silu)
    silu_backward = taped(elementwise.silu_backward)
    tanh = taped(elementwise.tanh)
    tanh_backward = taped(elementwise.tanh_backward)
    gelu = taped(elementwise.gelu)
    gelu_backward = taped(elementwise.gelu_backward)
    swiglu = taped(elementwise.swiglu)
    swiglu_backward = taped(elementwise.swiglu_backward)
    sum = taped(sums.sum)
    sum_backward = taped(sums.sum_backward)

    matmul = taped(linear.matmul)
    matmul_backward = taped(linear.matmul_backward)
    qkv_projection = taped(linear.qkv_projection)
    qkv_projection_backward = taped(linear.qkv_projection_backward)
    gate_up_swiglu = taped(linear.gate_up_swiglu)
    gate_up_swiglu_backward = taped(linear.gate_up_swiglu_backward)
    linear_gelu = taped(linear.linear_gelu)
    linear_gelu_backward = taped(linear.linear_gelu_backward)
    project = gemm.project
    conv1d = taped(conv.conv1d)
    conv1d_backward = taped(conv.conv1d_backward)

    embedding = taped(embeddings.embedding)
    embedding_backward = taped(embeddings.embedding_backward)
    look_up = embeddings.look_up

    rms_norm = taped(rowwise.rms_norm)
    rms_norm_backward = taped(rowwise.rms_norm_backward)
    add_rms_norm = taped(rowwise.add_rms_norm)
    add_rms_norm_backward = taped(rowwise.add_rms_norm_backward)
    softmax = taped(rowwise.softmax)
    softmax_backward = taped(rowwise.softmax_backward)
    top_k = taped(selection.top_k)

    rope = taped(rotary.rope)
    rope_backward = taped(rotary.rope_backward)
    attention = taped(flash_attention.attention)
    attention_backward = taped(flash_attention.attention_backward)
    attend = flash_attention.attend

    mse_loss = taped(losses.mse_loss)
    mse_loss_backward = taped(losses.mse_loss_backward)
    cross_entropy = taped(losses.cross_entropy)
    cross_entropy_backward = taped(losses.cross_entropy_backward)

    dequantize_u8 = taped(quantized.dequantize_u8)
    affine_dequantize = taped(quantized.affine_dequantize)

    sgd_update = taped(optim.sgd_update)
    adamw_update = taped(optim.adamw_update)
    grad_norm = taped(optim.grad_norm)
    clip_grad_norm = taped(optim.clip_grad_norm)
    grad_accumulate = taped(optim.grad_accumulate)
    grad_scale = taped(optim.grad_scale)

    def __repr__(self) -> str:
        return f"ComputeEngine({self.adapter})"
