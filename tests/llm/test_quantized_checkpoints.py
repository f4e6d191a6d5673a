"""FP8, AWQ, GPTQ and compressed-tensors checkpoints, as their makers' packages write them."""

import json
import shutil

import pytest
import torch
import transformers
from makers.record import CASES, DATA, IDS, digest
from published import publish, published_config
from safetensors.torch import load_file
from support import DEVICE, kernels

import fusewright as fw
from fusewright.llm.loader.checkpoint import LazyQuantized
from fusewright.llm.loader.sources import open_checkpoint

pytestmark = pytest.mark.filterwarnings("error::UserWarning:fusewright")

LAYER = "model.layers.0"
UP = f"{LAYER}.mlp.up_proj"


def read(case):
    folder = DATA / case
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def expected(case):
    return json.loads((DATA / case / "expected.json").read_text())


def logits(source, device=DEVICE, **options):
    return fw.load(source, device=device, dtype="float32", **options).logits(IDS, prefill=4)[-1]


def assert_gives_their_logits(ours, case):
    """Theirs are those of weights that were rounded to the checkpoint's dtype."""
    tolerance = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}[expected(case)["dtype"]]
    torch.testing.assert_close(ours, torch.tensor(expected(case)["logits"]), rtol=0, atol=tolerance)


@pytest.fixture
def reference():
    with fw.backend("reference"):
        yield


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_the_makers_own_and_stay_packed(case, reference):
    state = open_checkpoint(DATA / case, None).open_tensors()
    packed = {name: t for name, t in state.items() if isinstance(t, LazyQuantized)}
    values = state | {name: t.widen(DEVICE, torch.float32).cpu() for name, t in packed.items()}
    dtype = getattr(torch, expected(case)["dtype"])
    assert {name: digest(t.to(dtype)) for name, t in values.items()} == expected(case)["digests"]
    assert f"{LAYER}.mlp.down_proj.weight" in packed
    assert_gives_their_logits(logits(DATA / case), case)


@pytest.mark.parametrize(
    "case", ["gptqmodel-v2-mixed", "compressed-w4a16-w8a16", "compressed-fp8-per-tensor", "compressed-nvfp4"]
)
@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("triton", marks=pytest.mark.kernels),
        pytest.param("webgpu", marks=[pytest.mark.webgpu, pytest.mark.slow]),
    ],
)
def test_the_kernels_run_them(case, backend):
    with kernels("quantized_linear_kernel") if backend == "triton" else fw.backend("auto"):
        assert_gives_their_logits(logits(DATA / case, DEVICE if backend == "triton" else backend), case)


@pytest.mark.kernels
@pytest.mark.parametrize("case", ["autogptq-act-order", "compressed-act-order"])
def test_the_kernels_run_act_order(case):
    with kernels("gather_kernel", "quantized_linear_kernel"):
        assert_gives_their_logits(logits(DATA / case), case)


@pytest.mark.webgpu
def test_webgpu_widens_act_order_and_says_so():
    with pytest.warns(match="7 act-order matrices, .* are widened .* since webgpu"):
        assert_gives_their_logits(logits(DATA / (case := "autogptq-act-order"), "webgpu"), case)


@pytest.mark.parametrize("level", ["outer", "text"])
def test_inside_a_multimodal_checkpoint_with_a_module_across_shards(level, tmp_path, reference):
    config, tensors = read(case := "compressed-asymmetric")
    settings = {"quantization_config": config.pop("quantization_config")}
    whole = published_config(config | {"model_type": "ministral3"})
    whole["text_config"]["model_type"] = "mistral"
    (whole if level == "outer" else whole["text_config"]).update(settings)
    tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    scales = {name: tensors.pop(name) for name in list(tensors) if name.endswith("_scale")}
    tower = {"vision_tower.q_proj.weight_packed": torch.ones(3, dtype=torch.int32)}
    assert_gives_their_logits(logits(publish(tmp_path, whole, a=tensors, b=scales, c=tower)), case)


def test_compressed_tensors_as_its_first_versions_wrote_it(tmp_path, reference):
    """Under another key, and with zero points and group indices that say nothing."""
    config, tensors = read(case := "compressed-w4a16-w8a16")
    config["compression_config"] = config.pop("quantization_config")
    tensors[f"{UP}.weight_zero_point"] = torch.zeros(128, 2, dtype=torch.int8)
    tensors[f"{UP}.weight_g_idx"] = torch.full((64,), -1, dtype=torch.int32)
    assert_gives_their_logits(logits(publish(tmp_path, config, text=tensors)), case)


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("autoawq-4bit", lambda: transformers.AwqConfig(4, 32).to_dict()),
        ("autogptq-4bit", lambda: transformers.GPTQConfig(4, group_size=32).to_dict()),
        (
            "autogptq-4bit",
            lambda: {"quant_method": "gptq", "bits": 4, "group_size": 32, "lm_head": {"bits": 16}},
        ),
    ],
)
def test_configs_as_others_write_them(case, settings, tmp_path, reference):
    config, tensors = read(case)
    folder = publish(tmp_path, config | {"quantization_config": settings()}, text=tensors)
    assert_gives_their_logits(logits(folder), case)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("autogptq-4bit", {}),
        ("autogptq-4bit", {"desc_act": True, "static_groups": True}),
        ("autogptq-4bit", {"desc_act": True, "dynamic": {"+:.*": {"desc_act": False}}}),
        ("autogptq-8bit-per-channel", {"desc_act": True}),
    ],
)
def test_groups_that_are_in_order_need_no_g_idx(case, changes, tmp_path, reference):
    config, tensors = read(case)
    config["quantization_config"] |= changes
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("g_idx")}
    assert_gives_their_logits(logits(publish(tmp_path, config, text=tensors)), case)


def test_under_autogptqs_default_file_name(tmp_path, reference):
    shutil.copy(DATA / (case := "autogptq-4bit") / "config.json", tmp_path)
    shutil.copy(DATA / case / "model.safetensors", tmp_path / "gptq_model-4bit-32g.safetensors")
    assert_gives_their_logits(logits(tmp_path), case)


def test_8_bit_awq_from_other_writers_has_vllms_order(tmp_path, reference):
    config, tensors = read(case := "gptqmodel-awq-8bit")
    del config["quantization_config"]["meta"]
    for name, words in tensors.items():
        if name.endswith(("qweight", "qzeros")):
            tensors[name] = (
                words.view(torch.uint8).view(-1, 4)[:, [0, 2, 1, 3]].view(torch.int32).view_as(words)
            )
    assert_gives_their_logits(logits(publish(tmp_path, config, text=tensors)), case)


def test_quantize_applies_to_fp8_and_to_widened_weights(tmp_path, reference):
    fp8, (config, tensors) = DATA / "transformers-fp8-blocks", read("autogptq-act-order")
    for name in [name for name in tensors if name.endswith("g_idx")]:
        tensors[name][0] ^= 1
    unequal_groups = publish(tmp_path, config, text=tensors)
    assert fw.load(fp8, quantize="int4").weight_bytes < 0.6 * fw.load(fp8).weight_bytes
    with pytest.warns(match="widened.*unequal sizes"):
        for source in (fp8, unequal_groups):
            torch.testing.assert_close(logits(source, quantize="int8"), logits(source), rtol=0, atol=0.1)
    with pytest.raises(ValueError, match="quantize must be None for a file that is already quantised"):
        fw.load(DATA / "autoawq-4bit", quantize="int8")


def test_quantize_is_not_advised_where_it_would_be_refused(tmp_path):
    config, tensors = read("autogptq-act-order")
    tensors[f"{LAYER}.mlp.down_proj.g_idx"][0] ^= 1
    with pytest.warns(match="widened.*unequal sizes$"):
        fw.load(publish(tmp_path, config, text=tensors), device="cpu")


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("autoawq-4bit", {"quant_method": "bitsandbytes"}, "quant_method must be .*, got 'bitsandbytes'"),
        ("autoawq-4bit", {"quant_method": None, "quant_algo": "FP8"}, "got 'modelopt'"),
        ("autoawq-4bit", {"version": "GEMV"}, "AWQ version must be gemm, got 'gemv'"),
        ("autoawq-4bit", {"backend": "llm-awq"}, "llm-awq's format is not supported"),
        ("autoawq-4bit", {"bits": 8}, r"packs 128 values in 16 words|packs 64 values in 8 words"),
        ("autoawq-4bit", {"group_size": 16}, "fits no group or block size"),
        ("autoawq-4bit", {"group_size": "32"}, "group_size must be an integer"),
        ("autogptq-4bit", {"bits": 3}, "bits of gptq weights must be 4 or 8, got 3"),
        ("autogptq-4bit", {"dynamic": {"+:.*": {"bits": 2}}}, "must be 4 or 8, got 2"),
        ("autogptq-4bit", {"checkpoint_format": "marlin"}, "GPTQ format must be .*, got 'marlin'"),
        ("autogptq-4bit", {"is_marlin_format": True}, "Marlin's format"),
        ("autogptq-4bit", {"rotation": "hadamard"}, "rotation='hadamard' is not supported"),
        ("compressed-w8a8", {"format": "marlin-24"}, "format must be .*, got 'marlin-24'"),
        ("compressed-w8a8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        ("compressed-w8a8", {"transform_config": {"u": {"apply": [{"location": "input"}]}}}, "transform"),
        ("transformers-fp8-blocks", {"weight_scale_semantics": "inverse"}, "GPTQModel's FP8"),
        ("transformers-fp8-blocks", {"weight_block_size": [64, 64]}, "fits no group or block size"),
        ("autogptq-4bit", None, "q_proj.qweight is quantised, but no quantization_config"),
        ("compressed-w8a8", None, "torch.int8, but no quantization_config"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_variant_that_cannot_run_is_refused_by_name(case, changes, message, tmp_path):
    config, tensors = read(case)
    config["quantization_config"] = changes and config["quantization_config"] | changes
    with pytest.raises((TypeError, ValueError), match=message):
        fw.load(publish(tmp_path, config, text=tensors), device="cpu")


def test_mlx_is_refused_by_name(tmp_path):
    config, _ = read("autoawq-4bit")
    config["quantization"] = config["quantization_config"] = {"group_size": 64, "bits": 4}
    with pytest.raises(ValueError, match="MLX's format is not supported"):
        fw.load(publish(tmp_path, config), device="cpu")


@pytest.mark.parametrize(
    ("case", "key", "damage", "message"),
    [
        ("autoawq-4bit", "qzeros", None, "is missing .*up_proj.qzeros"),
        ("autoawq-4bit", "qzeros", lambda t: t[:1], r"qzeros must have shape \[2, 16\]"),
        ("autogptq-4bit", "qweight", torch.Tensor.short, "qweight must be torch.int32, got torch.int16"),
        ("autogptq-4bit", "g_idx", lambda t: t + 1, "g_idx must hold numbers of groups, from 0 to 1"),
        ("autogptq-act-order", "g_idx", None, "is missing .*up_proj.g_idx, .* act-order"),
        ("compressed-act-order", "weight_g_idx", None, "is missing .*up_proj.weight_g_idx, .* act-order"),
        ("compressed-asymmetric", "weight_zero_point", None, "is missing .*zero_point, .* asymmetric"),
        ("compressed-asymmetric", "weight_zero_point", lambda t: t[1:], "zero_point must have shape"),
        ("compressed-w8a8", "weight_scale", None, "is missing .*up_proj.weight_scale"),
        ("compressed-fp8-per-channel", "weight", lambda t: t.to(torch.float8_e5m2), "got torch.float8_e5m2"),
        ("compressed-fp8-per-channel", "weight", lambda t: t.float().log().to(t.dtype), "holds NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_module_is_named(case, key, damage, message, tmp_path):
    config, tensors = read(case)
    whole = tensors.pop(name := f"{UP}.{key}")
    with pytest.raises(ValueError, match=message):
        fw.load(
            publish(tmp_path, config, text=tensors | ({name: damage(whole)} if damage else {})), device="cpu"
        )
