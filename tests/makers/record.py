"""Has each format's own package quantise and save a tiny model, and records the weights that it reads back.

    python tests/makers/record.py autoawq-4bit [more cases...]

The packages need different versions of transformers, so run each case where its own is installed. Each
folder's expected.json says which versions wrote it. No GPU is needed.
"""

import hashlib
import json
import shutil
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

DATA = Path(__file__).parent / "data"
VOCABULARY, IDS = 32, [5, 9, 30, 2, 17, 11]
CALIBRATION = torch.randint(3, VOCABULARY, (16, 32), generator=torch.Generator().manual_seed(0))
SAMPLES = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in CALIBRATION.tolist()]


def digest(weight):
    """Of the values, so -0 counts as 0."""
    return hashlib.sha256((weight.float() + 0.0).contiguous().numpy().tobytes()).hexdigest()[:16]


def save_unquantized(folder, family, dtype, width):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, hidden_size=width, intermediate_size=2 * width, num_hidden_layers=1, num_attention_heads=2,
        num_key_value_heads=2, vocab_size=VOCABULARY, max_position_embeddings=64, tie_word_embeddings=False,
        pad_token_id=0, bos_token_id=1, eos_token_id=2,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        weight.data.normal_(float("norm" in name), weight.shape[1] ** -0.5 if weight.ndim == 2 else 0.2)
    # A group of one sign has a zero point of 0, which GPTQ's first format stores as -1.
    model.model.layers[0].self_attn.o_proj.weight.data[3].abs_()
    model.to(dtype).save_pretrained(folder)
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"t{i}": i for i in range(VOCABULARY)}, "t0"))
    special = {"pad_token": "t0", "bos_token": "t1", "eos_token": "t2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)


def tokenizer_of(source):
    return transformers.PreTrainedTokenizerFast.from_pretrained(source)


def weights_of(model, dtype):
    """Its state, with each quantised layer's weight as that layer applies it."""
    state = model.state_dict()
    for name, layer in model.named_modules():
        if hasattr(layer, "qweight"):
            layer.bias, columns = None, getattr(layer, "in_features", None) or layer.infeatures
            state[f"{name}.weight"] = layer(torch.eye(columns, dtype=dtype)[None])[0].T
    return state


def autoawq(source, out, dtype):
    from awq import AutoAWQForCausalLM

    model = AutoAWQForCausalLM.from_pretrained(source, device_map="cpu")
    settings = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
    model.quantize(tokenizer_of(source), settings, calib_data=CALIBRATION.tolist(), max_calib_seq_len=32)
    model.save_quantized(out)
    with mock.patch("awq.modules.linear.gemm.TRITON_AVAILABLE", False):
        return weights_of(model.model, dtype)


def auto_gptq(source, out, dtype, **settings):
    from auto_gptq import AutoGPTQForCausalLM, BaseQuantizeConfig

    with mock.patch("torch.cuda.is_available"):
        model = AutoGPTQForCausalLM.from_pretrained(source, BaseQuantizeConfig(**settings), torch_dtype=dtype)
    with (
        mock.patch("auto_gptq.modeling._base.CUDA_0", torch.device("cpu")),
        mock.patch("torch.cuda.synchronize"),
    ):
        model.quantize(SAMPLES, use_cuda_fp16=False)
    model.quantize_config.model_file_base_name = "model"
    model.save_quantized(out)
    return weights_of(model.model, dtype)


def gptqmodel(source, out, dtype, **settings):
    from gptqmodel import GPTQModel, QuantizeConfig

    backend = "awq_torch" if settings.get("method") == "awq" else "gptq_torch"
    model = GPTQModel.load(source, QuantizeConfig(**settings, offload_to_disk=False), dtype=dtype)
    model.quantize(SAMPLES, backend=backend)
    model.save(out)
    return weights_of(GPTQModel.load(out, backend=backend, device="cpu", dtype=dtype).model.eval(), dtype)


def llmcompressor(source, out, dtype, calibrate=False, gptq=False, ignore=("lm_head",), **settings):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    model = transformers.AutoModelForCausalLM.from_pretrained(source, torch_dtype=dtype)
    targets = {"targets": "Linear"} if "scheme" in settings else {}
    recipe = (GPTQModifier if gptq else QuantizationModifier)(ignore=list(ignore), **targets, **settings)
    data = {"dataset": Dataset.from_list(SAMPLES), "num_calibration_samples": 16} if calibrate or gptq else {}
    oneshot(model=model, processor=tokenizer_of(source), recipe=recipe, **data)
    model.save_pretrained(out, save_compressed=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(out, torch_dtype=dtype)
    if transformers.__version__.startswith("4."):  # decompresses while loading, or not at all
        unpacked = transformers.CompressedTensorsConfig(run_compressed=False)
        model = type(model).from_pretrained(out, torch_dtype=dtype, quantization_config=unpacked)
    model(CALIBRATION[:1])  # the first call decompresses
    return model.state_dict()


def transformers_fp8(source, out, dtype, **settings):
    """Its loader quantises only on a GPU, so the conversion that it would apply is called directly."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    model.config.quantization_config = transformers.FineGrainedFP8Config(**settings)
    state = model.state_dict()
    state |= Fp8Quantize(model.config).convert({k: v for k, v in state.items() if "proj.weight" in k})
    model.config.save_pretrained(out)
    save_file(state, Path(out, "model.safetensors"), {"format": "pt"})
    return transformers.AutoModelForCausalLM.from_pretrained(out, dtype=dtype).state_dict()


def groups(**weights):
    """compressed-tensors' `config_groups`, from patterns of module names."""
    return {name: {"targets": [f"re:.*{name}.*"], "weights": args} for name, args in weights.items()}


def case(write, family="llama", dtype=torch.float16, width=64, **settings):
    return SimpleNamespace(
        write=partial(write, **settings), package=write.__name__, model=(family, dtype, width)
    )


BF16, INT4 = torch.bfloat16, {"num_bits": 4, "strategy": "group", "group_size": 32}
OVERRIDES = {r"+:.*down_proj": {"bits": 8, "group_size": 64}, r"-:.*o_proj": {}}
CASES = {
    "autoawq-4bit": case(autoawq, "qwen2"),
    "autogptq-4bit": case(auto_gptq, bits=4, group_size=32, desc_act=False),
    "autogptq-8bit-per-channel": case(auto_gptq, "qwen2", bits=8, group_size=-1, desc_act=True),
    "autogptq-act-order": case(auto_gptq, bits=4, group_size=32, desc_act=True),
    "gptqmodel-asymmetric": case(gptqmodel, bits=4, group_size=32, sym=False, desc_act=False),
    "gptqmodel-v2-mixed": case(
        gptqmodel, bits=4, group_size=16, sym=False, desc_act=False, format="gptq_v2", dynamic=OVERRIDES
    ),
    "gptqmodel-awq-8bit": case(gptqmodel, bits=8, group_size=32, sym=False, method="awq", format="gemm"),
    "compressed-w4a16-w8a16": case(
        llmcompressor, "qwen2", BF16, ignore=["re:.*k_proj"],
        config_groups=groups(mlp=INT4, self_attn={"num_bits": 8, "strategy": "channel"}, lm_head=INT4),
    ),
    "compressed-asymmetric": case(
        llmcompressor, dtype=torch.float32, config_groups=groups(proj=INT4 | {"symmetric": False})
    ),
    "compressed-act-order": case(
        llmcompressor, gptq=True, config_groups=groups(proj=INT4 | {"actorder": "group"})
    ),
    "compressed-w8a8": case(llmcompressor, dtype=BF16, scheme="W8A8"),
    "compressed-fp8-per-tensor": case(
        llmcompressor, "phi3", BF16, scheme="FP8", calibrate=True,
        kv_cache_scheme={"num_bits": 8, "type": "float", "strategy": "tensor"},
    ),
    "compressed-fp8-per-channel": case(llmcompressor, dtype=BF16, scheme="FP8_DYNAMIC"),
    "compressed-fp8-blocks": case(llmcompressor, dtype=BF16, width=96, scheme="FP8_BLOCK"),
    "compressed-mxfp4": case(llmcompressor, dtype=BF16, scheme="MXFP4A16"),
    "compressed-nvfp4": case(llmcompressor, dtype=BF16, scheme="NVFP4A16"),
    "transformers-fp8-blocks": case(transformers_fp8, dtype=BF16, width=128),
}  # fmt: skip
PACKAGES = {"llmcompressor": ("llmcompressor", "compressed-tensors"), "transformers_fp8": ()}


def record(name):
    spec, (_, dtype, _) = CASES[name], CASES[name].model
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as out:
        save_unquantized(source, *spec.model)
        state = spec.write(source, out, dtype)
        plain = transformers.AutoModelForCausalLM.from_pretrained(source, torch_dtype=torch.float32)
        (folder := DATA / name).mkdir(parents=True, exist_ok=True)
        for file in ("config.json", "model.safetensors"):
            shutil.copy(Path(out, file), folder)
    plain.load_state_dict(state := {key: state[key] for key in plain.state_dict()})
    packages = (*PACKAGES.get(spec.package, (spec.package,)), "transformers")
    expected = {
        "written_by": {package: version(package) for package in packages},
        "dtype": str(dtype).removeprefix("torch."),
        "digests": {key: digest(weight) for key, weight in state.items()},
        "logits": [round(x, 5) for x in plain(torch.tensor([IDS])).logits[0, -1].tolist()],
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        for name in sys.argv[1:]:
            record(name)
