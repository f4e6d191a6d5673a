"""Compiles kernels for a GPU that need not be present: `offline_compiler.py sm_90 [--exhaustive|--brief]`.

The public functions run on meta tensors, with each launch swapped for a compilation, so the kernels
get exactly the settings that the card would give them. It cannot share a process with the interpreter.
"""

import dataclasses
import itertools
import json
import re
import sys

import torch
import triton
from models import OLMO_2_1B, shallow
from quantized_formats import FORMATS, random_weight
from triton.backends.compiler import GPUTarget

import fusewright as fw
from fusewright.bench.shapes import MOE_SHAPES, SHAPES
from fusewright.ops import specs
from fusewright.runtime import backend, launch, target
from fusewright.runtime.spec import Random
from fusewright.runtime.target import Target

KB = 1024
CARDS = {
    "sm_80": (GPUTarget("cuda", 80, 32), Target("sm_80", 108, 163 * KB)),
    "sm_89": (GPUTarget("cuda", 89, 32), Target("sm_89", 128, 99 * KB)),
    "sm_90": (GPUTarget("cuda", 90, 32), Target("sm_90", 132, 227 * KB, supports_pdl=True)),
    "sm_100": (GPUTarget("cuda", 100, 32), Target("sm_100", 148, 227 * KB, supports_pdl=True)),
    "sm_120": (GPUTarget("cuda", 120, 32), Target("sm_120", 170, 99 * KB, supports_pdl=True)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Target("gfx942", 304, 64 * KB)),
}


class AbsentDriver:
    def __init__(self, gpu):
        self.get_current_target = lambda: gpu
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def pretend(card):
    """Make launches compile for `card`. Returns the dict that collects the compiled kernels."""
    gpu, limits = CARDS[card]
    compiled = {}

    def compile_only(self, tensors):
        kernel = self.kernel.warmup(*tensors, grid=self.grid, **self.fixed)
        kernel.early = self.fixed.get("EARLY", False)
        compiled[kernel.hash] = kernel

    triton.knobs.compilation.disable_line_info = True  # a tenth of the time
    triton.runtime.driver.set_active(AbsentDriver(gpu))
    launch.Launch.through_triton = compile_only
    backend.triton_unavailable_reason = lambda device: None
    target.target_of = lambda device: limits  # before the kernel files import it
    return compiled


def meta_model(settings, dtype, quantize=None, has_mtp=False):
    """The CUDA runner, for one layer of each kind."""
    import transformers

    from fusewright.llm.backends.device import TorchDeviceModel
    from fusewright.llm.loader.checkpoint import LazyStack
    from fusewright.llm.loader.weights import HostWeights
    from fusewright.llm.models.build import weight_slots
    from fusewright.llm.models.registry import family_of

    family = family_of(settings["model_type"])
    spec = family.build_spec(
        transformers.CONFIG_MAPPING[family.model_type].from_dict(shallow(settings, settings["vocab_size"]))
    )
    spec = dataclasses.replace(spec, has_mtp=has_mtp)
    slots = weight_slots(spec, family.names)
    weights = HostWeights(
        spec, family, {name: torch.zeros(()).expand(slot.shape) for name, slot in slots.items()}
    )
    for name, weight in weights.tensors.items():
        tensor = torch.empty(weight.shape, device="meta")
        weights.tensors[name] = (
            LazyStack(tensor, dtype)
            if slots[name].role.startswith("experts") and tensor.ndim == 3
            else tensor
        )
    if quantize:
        weights.quantize(quantize)
    return TorchDeviceModel(weights, torch.device("meta"), dtype, share=False).new_runner(
        "triton", 32_768, None
    )


def run_op(spec, shape, dtype):
    args = spec.inputs(Random(dtype, "meta"), *shape)
    leaves = spec.leaves(args)
    result = spec.op(*args, **spec.options)
    if leaves:
        outputs = result if isinstance(result, tuple) else (result,)
        torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])


def run_format(name, rows):
    weight = random_weight(name, 16, 256, "meta")
    fw.quantized_linear(torch.empty(rows, 256, dtype=torch.bfloat16, device="meta"), weight)


def run_gather(runner, use_pdl):
    """For an act-order matrix."""
    from fusewright.llm.backends.cuda.gather import gather

    x = torch.empty(1, runner.model.spec.hidden_size, dtype=runner.dtype, device="meta")
    gather(x, runner.model.layers[0].mlp.norm, torch.empty_like(x[0], dtype=torch.int32), x, use_pdl)


def run_optimizer(dtype):
    param = torch.empty(10**5, dtype=dtype, device="meta")
    param.grad = torch.empty_like(param)
    fw.optim.AdamW([param]).step()


def run_fine_tuning(rank, tokens):
    from fusewright.hf.lora import lora_linears
    from fusewright.hf.lora_gemms import Projection
    from fusewright.hf.wide_attention import wide_attention

    x = torch.empty(1, 1, tokens, 512, dtype=torch.bfloat16, device="meta", requires_grad=True)
    a = torch.empty(rank, 512, device="meta", requires_grad=True)
    (out,) = lora_linears(x, [Projection(x.new_empty(512, 512), None, a, a.T)])
    wide_attention(out, x, x, None, 1.0).sum().backward()


def run_prefill(runner, length):
    from fusewright.llm.backends.cuda.prefill import PrefillSteps
    from fusewright.llm.engine.pages import PagePool
    from fusewright.llm.engine.request import Request, SamplingParams
    from fusewright.llm.engine.runner import WorkItem
    from fusewright.llm.models.forward import forward

    item = WorkItem(Request([0] * (length + 3), 256, SamplingParams()), length % 3, length)
    assert PagePool(runner.allocator).reserve(item.request.pages, item.end)
    forward(runner.model, PrefillSteps(runner, [item], runner._prefill_plan))


def run_decode(runner, rows, has_long_row=False, kind="decode"):
    runner._graph(rows, has_long_row, kind).run()


def run_experts(runner, *row_counts):
    """Those of one layer, without the rest of a step."""
    from fusewright.llm.backends.cuda.experts import ExpertsPlanner

    moe = runner.model.layers[0].mlp
    for rows in row_counts:
        x = torch.empty(rows, runner.model.spec.hidden_size, dtype=runner.dtype, device="meta")
        experts = ExpertsPlanner(with_shared=True).plan(x, moe)
        experts.route(x, norm := moe.norm if experts.fuses_norms else None)
        experts.mix(x, norm, x, x)


def run_every_kernel(qwen):
    """Once, in bfloat16, on a real size."""
    from fusewright.ops.linear_cross_entropy.statistics import token_statistics
    from fusewright.ops.linear_gelu.kernels import plan_after_cublas

    for spec in specs().values():
        run_op(spec, spec.workloads[0].shape, torch.bfloat16)
    run_op(specs()["rms_norm"], (4, 2**18), torch.bfloat16)
    run_op(specs()["mhc_pre"], (512, 4, 4096), torch.bfloat16)  # too few tokens for a single pass
    run_op(specs()["linear_cross_entropy"], (512, 64, 32_000), torch.float16)
    head = specs()["linear_cross_entropy"].inputs(Random(torch.bfloat16, "meta"), 512, 64, 151_936)
    token_statistics(*head, 30.0, True)
    x, weight, bias = specs()["linear_gelu"].inputs(Random(torch.bfloat16, "meta"), 8192, 768, 3072)
    plan_after_cublas(x, weight, "gelu")(x, weight, bias)
    run_op(specs()["linear_gelu"], (4096, 640, 2560), torch.bfloat16)
    run_op(specs()["swiglu_mlp"], (4096, 128, 512), torch.bfloat16)
    with torch.no_grad():
        for dtype in (torch.bfloat16, torch.float32):
            specs()["ffn"].op(*specs()["ffn"].inputs(Random(dtype, "meta"), 10**5, 128, 512))
    run_training_ops(100)
    run_training_ops(400)  # ROCm compiles apart for tensors under 2 GiB
    run_optimizer(torch.bfloat16)
    run_gather(qwen, target.target_of("meta").supports_pdl)
    run_fine_tuning(16, 8192)
    for rows in (16, 512):
        run_op(specs()["quantized_linear"], (rows, 1536, 1536, 4), torch.bfloat16)
    run_format("Q6_K", 8)  # a step has as many words of the weight as of x
    run_decode(meta_model(SHAPES["llama-3.1-8b"], torch.bfloat16, "int4"), 8)
    run_prefill(qwen, 100)
    run_prefill(qwen, 1000)
    run_prefill(qwen, 2049)
    for name in ("qwen3.5-0.8b", "gemma-4-e2b", "lfm2.5-1.2b"):
        run_decode(model := meta_model(SHAPES[name], torch.bfloat16), 1)
        run_prefill(model, 1000)
        if name != "gemma-4-e2b":
            run_decode(model, 8, kind="verify_one")
    run_decode(olmo := meta_model(OLMO_2_1B, torch.bfloat16), 1)
    run_prefill(olmo, 100)
    for kind in ("decode", "draft"):
        run_decode(meta_model(SHAPES["qwen3.5-0.8b"], torch.bfloat16, has_mtp=True), 1, kind=kind)
    for rows in (1, 8):
        run_op(specs()["moe"], (rows, *specs()["moe"].workloads[0].shape[1:]), torch.bfloat16)
    for name in ("qwen3.6-35b-a3b", "gpt-oss-20b"):
        run_experts(meta_model(MOE_SHAPES[name], torch.bfloat16, "int4" if "qwen" in name else None), 1, 512)
    run_attention(128, torch.bfloat16)  # whose keys sum over whole groups
    run_attention(128, torch.bfloat16, cu_seqlens=torch.empty(9, dtype=torch.int32, device="meta"))


def run_attention(head_dim, dtype, **options):
    spec = dataclasses.replace(specs()["attention"], options=options)
    run_op(spec, (1, 32, 8, 4096, 4096, head_dim), dtype)


def run_training_ops(tokens):
    for name in ("add_rms_norm", "swiglu", "cross_entropy"):
        run_op(specs()[name], (tokens, *specs()[name].workloads[0].shape[1:]), torch.bfloat16)


def run_tight_fits():
    """The kernels whose H100 tiles would overfill a B200."""
    run_op(specs()["ffn"], (10**5, 256, 1024), torch.bfloat16)
    run_op(specs()["ffn"], (10**5, 128, 512), torch.float32)
    run_op(specs()["fourier_derivatives"], specs()["fourier_derivatives"].workloads[0].shape, torch.float32)


def run_every_variant(limits):
    """The other dtypes, and each choice of tile."""
    for spec, dtype in itertools.product(specs().values(), (torch.float16, torch.float32)):
        run_op(spec, spec.cases[-1], dtype)
    for name in ("qkv_projection", "gate_up_swiglu"):
        run_op(specs()[name], (10**5, *specs()[name].workloads[0].shape[1:]), torch.bfloat16)
    for rows, odd in itertools.product((1, 333, 1000), (0, 1)):
        run_op(specs()["linear_gelu"], (rows, 320 + odd, 2560 + odd), torch.bfloat16)
    counts = (100, 500, 1000, 2000, 4000, 5000, 10**5) if limits.has_large_smem else (10**5,)
    for rows, width, dtype in itertools.product(counts, (128, 256), (torch.bfloat16, torch.float32)):
        run_op(specs()["ffn"], (rows, width, 2048), dtype)
    for n, dtype in itertools.product((4, 16), (torch.bfloat16, torch.float32)):
        run_op(specs()["mhc_pre"], (8192, n, 1024), dtype)
    for head_dim, dtype in itertools.product((64, 128, 256), (torch.bfloat16, torch.float32)):
        run_attention(head_dim, dtype)
        run_attention(
            head_dim, dtype, mask=torch.empty(4096, 4096, device="meta"), softcap=30.0, dropout_p=0.1
        )
    for rank, tokens in itertools.product((8, 32, 64), (512, 8192)):
        run_fine_tuning(rank, tokens)
    mlp = specs()["swiglu_mlp"]
    frozen_w_down = dataclasses.replace(mlp, op=lambda *args: mlp.op(*args[:3], args[3].detach()))
    for spec, width in itertools.product((mlp, frozen_w_down), (128, 136, 4096)):
        run_op(spec, (6300, width, 8192), torch.float16)
    run_op(specs()["fourier_derivatives"], (10**5, 4, 64, 128, 8, 1), torch.float32)
    hessian = dataclasses.replace(
        specs()["fourier_derivatives"], options={"hessian": True, "activation": "silu"}
    )
    run_op(hessian, (10**5, 3, 64, 64, 4, 3), torch.float32)
    for name, rows in itertools.product(FORMATS, (1, 8, 16)):
        run_format(name, rows)
    for format in ("int4", "int8"):
        for rows in (1, 8, 16, 32, 256):
            run_decode(meta_model(SHAPES["qwen2.5-1.5b"], torch.bfloat16, format), rows)
    for name, dtype in itertools.product(("qwen3.5-4b", "gemma-4-e2b"), (torch.bfloat16, torch.float32)):
        run_prefill(model := meta_model(SHAPES[name], dtype), 100)
        for rows in (1, 8, 64, 256):
            run_decode(model, rows)
        run_decode(model, 16, kind="verify_one")
        run_decode(model, 64, kind="verify_many")
    for name, dtype, format in itertools.product(MOE_SHAPES, (torch.bfloat16, torch.float32), (None, "int4")):
        run_experts(model := meta_model(MOE_SHAPES[name], dtype, format), 1, 8, 256, 8192)
        if name == "gpt-oss-20b" and format is None:  # for its sinks
            run_prefill(model, 100)
            run_decode(model, 1)
            run_decode(model, 8, kind="verify_one")
    for format, rows in itertools.product((None, "int4"), (1, 8, 64)):
        run_decode(meta_model(OLMO_2_1B, torch.bfloat16, format), rows)
    widest = meta_model({**SHAPES["qwen3-0.6b"], "head_dim": 256}, torch.float16)
    for model in (widest, meta_model(SHAPES["smollm2-135m"], torch.float32)):
        run_prefill(model, 100)
        run_decode(model, 1)
        run_decode(model, 8)
        run_decode(model, 128)


def before_its_wait(kernel):
    """How a PDL kernel touches global memory while the previous one may still be running."""
    start, waits, _ = kernel.asm.get("ptx", "").partition("griddepcontrol.wait")
    return sorted(set(re.findall(r"\b(ld|st|atom|red)\.\S*global", start))) if waits else []


def describe(kernel):
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "tensor_memory": getattr(kernel.metadata, "tmem_size", None) or 0,
        "float64": bool(re.search(": f64|xf64>", kernel.asm["ttgir"])),
        "waits": "griddepcontrol.wait" in kernel.asm.get("ptx", ""),
        "pdl": bool(getattr(kernel.metadata, "launch_pdl", False)),
        "early": kernel.early,
        "before_its_wait": before_its_wait(kernel),
    }


def brief(card):
    compiled = pretend(card)
    with fw.backend("triton"):
        run_tight_fits()
    print(json.dumps({"limit": CARDS[card][1].shared_memory, "kernels": [*map(describe, compiled.values())]}))


def main(card, exhaustive):
    compiled = pretend(card)
    qwen = meta_model(SHAPES["qwen2.5-1.5b"], torch.bfloat16)
    with fw.backend("triton"):
        run_decode(qwen, 1)
        run_decode(qwen, 8)
        run_decode(qwen, 16)
        run_decode(qwen, 64)
        run_decode(qwen, 64, has_long_row=True)
        run_op(specs()["gate_up_swiglu"], (8, 1000, 1000), torch.bfloat16)  # whose rows are 16-byte aligned
        # Biases and the odd scalar aside, these must load 16 bytes at a time.
        narrow = [
            k.name
            for k in compiled.values()
            if len(re.findall(r"ld\.global\S*\.b16", k.asm.get("ptx", ""))) > 16
        ]
        run_every_kernel(qwen)
        if exhaustive:
            run_every_variant(CARDS[card][1])

        before = len(compiled)
        for length in (*range(1, 40), 64, 255, 256, 300, 313, 2048):
            run_prefill(qwen, length)
        for rows in (2, 4):
            run_decode(qwen, rows)
        for tokens in (1, 16, 17):
            run_op(specs()["attention"], (1, 32, 8, tokens, 2 * tokens + 1, 128), torch.bfloat16)
            run_training_ops(tokens)
    kernels = [describe(kernel) for kernel in compiled.values()]
    late = [kernel["name"] for kernel in kernels[before:]]
    limit = CARDS[card][1].shared_memory
    print(json.dumps({"limit": limit, "kernels": kernels, "compiled_late": late, "narrow_loads": narrow}))


if __name__ == "__main__":
    if "--brief" in sys.argv:
        brief(sys.argv[1])
    else:
        main(sys.argv[1], "--exhaustive" in sys.argv)
