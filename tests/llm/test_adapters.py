"""LoRA adapters as PEFT saves them and holds them, against PEFT's own merge and forward pass."""

import copy
import json
import re
import warnings

import gguf_models
import pytest
import torch
from adapters import IDS, adapt, assert_differ, assert_runs_as, logits, merged, peft, train
from mock_hub import REPO, mock_hub
from models import FAMILIES, MOE_FAMILIES, ONE_OF_EACH, SMALLEST, build, byte_tokenizer
from published import per_expert, publish, published_config, published_tensors, wrapped
from safetensors.torch import load_file, save_file
from support import DEVICE, python

import fusewright as fw
from fusewright.llm.loader import lora, weights
from fusewright.llm.loader.sources import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:::peft.*")

BIASED, TIED = SMALLEST | {"attention_bias": True}, SMALLEST | {"tie_word_embeddings": True}
Q = "base_model.model.model.layers.0.self_attn.q_proj"
VOCABULARY_MODULES = ["embed_tokens", "lm_head"]


@pytest.fixture(autouse=True)
def on_the_reference_path(monkeypatch):
    """Merging is the same for every back end. Chunks of rows are small, so that a matrix has several."""
    for module in (lora, weights):
        monkeypatch.setattr(
            module, "row_chunks", lambda rows, *_: (slice(i, i + 50) for i in range(0, rows, 50))
        )
    with fw.backend("reference"):
        yield


@pytest.fixture
def saved(tmp_path):
    """A model, its adapted copy, and their folders."""
    base = build()
    base.save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    base.name_or_path = str(tmp_path / "base")
    (model := adapt(base)).save_pretrained(tmp_path / "adaptér")
    return base, model, tmp_path / "base", tmp_path / "adaptér"


def load(source, **options):
    return fw.load(source, device=DEVICE, **options)


def assert_merges(base, model, folder, oracle, **saving):
    """From memory and from files."""
    before = copy.deepcopy(model.state_dict())
    assert_differ(base, oracle)
    model.save_pretrained(folder, **saving)
    assert_runs_as(load(model), oracle)
    assert_runs_as(load(base, adapter=folder), oracle)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def edit(folder, change=None, **settings):
    config, file = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    if change:
        change(tensors := {name: tensor.clone() for name, tensor in load_file(file).items()})
        save_file(tensors, file)


OPTIONS = {
    "patterns": {
        "rank_pattern": {"q_proj": 2, r"layers\.0\.mlp.*": 7},
        "alpha_pattern": {"proj": 1, "v_proj": 20},
    },
    "rslora": {"use_rslora": True, "rank_pattern": {"up_proj": 9}},
    "dora": {"use_dora": True},
    "vocabulary": {"target_modules": VOCABULARY_MODULES},
    "dora-vocabulary": {"target_modules": VOCABULARY_MODULES, "use_dora": True},
    "modules-to-save": {
        "target_modules": ["q_proj"],
        "modules_to_save": [*VOCABULARY_MODULES, "norm", "mlp"],
    },
    "biases": {"target_modules": ["v_proj"], "bias": "all"},
    "lora-bias": {"target_modules": ["v_proj", "o_proj"], "lora_bias": True},
    "tokens": {"trainable_token_indices": {"embed_tokens": IDS[:3], "lm_head": [5]}},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_an_adapter_merges_as_peft_merges_it(options, tmp_path):
    model = adapt(base := build(BIASED), **options)
    assert_merges(base, model, tmp_path, merged(model))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": IDS[:3]},
    ],
    ids=str,
)
def test_a_tied_head_runs_as_it_was_trained(options, tmp_path):
    model = adapt(base := build(TIED), **options)
    assert_merges(base, model, tmp_path, model)


@pytest.mark.parametrize("settings", [SMALLEST, TIED], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "options",
    [{}, {"modules_to_save": ["embed_tokens"]}, {"trainable_token_indices": [260]}, OPTIONS["vocabulary"]],
    ids=str,
)
def test_added_tokens_come_with_the_adapter(settings, options, tmp_path):
    (base := build(settings)).save_pretrained(tmp_path / "base")
    (tokenizer := copy.deepcopy(byte_tokenizer())).save_pretrained(tmp_path / "base")
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    (model := adapt(base, **options)).save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert_runs_as(llm := load(tmp_path / "base", adapter=tmp_path / "adapter"), model)
    assert llm.config.vocabulary == 261 and llm.encode("<done>")[-1] == 260
    assert llm.generate("a", logit_bias={260: 100}, max_new_tokens=3).token_ids == [260]


@pytest.mark.parametrize("name", ONE_OF_EACH | MOE_FAMILIES)
def test_every_linear_layer_of_a_family_merges(name, tmp_path):
    settings = (ONE_OF_EACH | MOE_FAMILIES)[name]
    experts = (
        {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]} if name in MOE_FAMILIES else {}
    )
    model = adapt(base := build(settings), alpha_pattern={"experts.down_proj": 11}, **experts)
    assert_merges(base, model, tmp_path / "adapter", oracle := merged(model))
    tensors = published_tensors(base, settings)
    if name in ("qwen3_moe", "lfm2_moe"):
        tensors = per_expert(tensors)
    folder = publish(tmp_path / "base", published_config(settings), only=tensors)
    assert_runs_as(load(folder, adapter=tmp_path / "adapter"), oracle)


def test_pefts_own_choice_of_routers_and_experts_merges(tmp_path):
    model = adapt(base := build(MOE_FAMILIES["qwen3_moe"]))
    assert_merges(base, model, tmp_path, merged(model))


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_multimodal_models_adapter_merges_into_its_text_model(name, tmp_path):
    settings = FAMILIES[name] | {"final_logit_softcapping": None}  # which Gemma 3's wrapper leaves out
    whole = wrapped(base := build(settings), settings)
    model = adapt(whole, alpha_pattern={r"language_model\.layers\.1\..*": 15})
    assert any("vis" in name and "lora_A" in name for name in model.state_dict())
    assert_merges(base, model, tmp_path, merged(model))


def test_the_adapters_in_memory_count_as_the_forward_pass_counts_them():
    model = adapt(base := build(), modules_to_save=["norm"])
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], use_dora=True))
    assert_runs_as(load(model), model)
    with model.disable_adapter():
        assert_runs_as(load(model), base)
    model.set_adapter("other")
    assert_runs_as(load(train(model)), model)
    model.base_model.set_adapter(["default", "other"])
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        assert_runs_as(load(model), model)
    model.merge_adapter()
    assert_runs_as(load(torch.compile(model)), model)
    with model.disable_adapter(), pytest.raises(ValueError, match="unmerge_adapter"):
        load(model)


def test_an_adapter_that_transformers_added_merges():
    (model := build()).add_adapter(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    assert_runs_as(load(model), model)


@pytest.mark.parametrize("name", ["phi3", "qwen3_moe"])
def test_it_merges_before_it_quantises(name):
    model = adapt(build((FAMILIES | MOE_FAMILIES)[name]))
    ours, theirs = (logits(load(each, quantize="int8")) for each in (model, merged(model)))
    error = (theirs - logits(load(model))).abs().mean()
    assert (ours - theirs).abs().mean() < 0.2 * error  # a last bit may still tip a weight's rounding


def test_16_bit_weights_are_summed_in_float32():
    model = adapt(build(dtype=torch.bfloat16), target_modules=["q_proj"], modules_to_save=["embed_tokens"])
    model.get_input_embeddings().modules_to_save.float()
    exact = merged(copy.deepcopy(model).float())
    assert_runs_as(load(model, dtype="float32"), exact)
    checkpoint = open_checkpoint(model)
    stored = weights.HostWeights(checkpoint.spec, checkpoint.family, checkpoint.open_tensors()).stored_dtype
    assert stored == torch.bfloat16  # which dtype="auto" means on a GPU


def test_a_folder_or_a_hub_name_finds_its_base_model(saved, tmp_path):
    _, model, base, adapter = saved
    assert_runs_as(llm := load(adapter), model)
    assert llm.tokenizer is not None
    with mock_hub(tmp_path / "cache") as hub:
        hub.publish({file.name: file.read_bytes() for file in adapter.iterdir()})
        assert_runs_as(load(REPO, revision="main"), model)
        assert_runs_as(load(base, adapter=REPO), model)
    edit(adapter, base_model_name_or_path=str(tmp_path / "moved"))
    with pytest.raises(FileNotFoundError, match=r"base model is missing .* give the model, with adapter="):
        load(adapter)


def test_the_command_line_takes_an_adapter(saved, run):
    _, model, base, adapter = saved
    merged(model).save_pretrained(base.with_name("merged"))
    flags = ("Hi", "--temperature", 0, "--max-new-tokens", 12, "--tokenizer", base, "--speculate", "none")
    plain, ours, theirs = (
        run("generate", source, *flags, *more)[:2]
        for source, *more in ([base], [base, "--adapter", adapter], [base.with_name("merged")])
    )
    assert ours == theirs != plain and ours[0] == 0


@pytest.mark.slow
def test_files_load_without_peft(saved):
    code = (
        "import sys; sys.modules['peft'] = None; import fusewright as fw; fw.load(sys.argv[1], device='cpu')"
    )
    assert (done := python("-c", code, str(saved[3]))).returncode == 0, done.stderr


def rename(old, new):
    return lambda tensors: tensors.update({k.replace(old, new): tensors.pop(k) for k in list(tensors)})


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (rename("layers.0", "layers.1"), {}, "changes model.layers.1.* which the model does not have"),
        (
            lambda t: t.update({"base_model.model.score.weight": torch.ones(2, 32)}),
            {},
            "changes score.weight",
        ),
        (
            lambda t: t.update({f"{Q}.lora_A.weight": torch.ones(4, 40)}),
            {},
            r"q_proj.weight of shape \[32, 40\]",
        ),
        (lambda t: t.pop(f"{Q}.lora_B.weight"), {}, "missing model.layers.0.self_attn.q_proj.lora_B"),
        (lambda t: t[f"{Q}.lora_B.weight"].fill_(torch.nan), {}, "q_proj.lora_B.weight holds NaN"),
        (lambda t: t.update({f"{Q}.lora_B.bias": torch.ones(32)}), {}, "lora_bias .* has no bias"),
        (dict.clear, {}, "holds no tensors"),
        (None, {"r": 8}, "rank 8, but"),
        (None, {"lora_alpha": "16"}, "lora_alpha must be a number"),
        (None, {"rank_pattern": {"(": 2}}, "rank_pattern must map"),
        (None, {"use_dora": True}, "missing .*lora_magnitude_vector"),
        (None, {"peft_type": "IA3"}, "peft_type is IA3"),
        (None, {"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        (None, {"init_lora_weights": "pissa"}, "'pissa' may be for changed base weights"),
        (None, {"base_model_name_or_path": None}, "names no base model"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(saved, change, settings, message):
    edit(saved[3], change, **settings)
    with pytest.raises(ValueError, match=message):
        load(saved[3])


def test_a_folder_with_a_model_and_an_adapter_gives_its_own_weights(saved):
    """They may be the merged model or the adapter's base, and only the caller knows which."""
    base, model, _, folder = saved
    base.config.save_pretrained(folder)  # as some trainers do, which makes no model
    assert_runs_as(load(folder), merged(model))
    edit(folder, base_model_name_or_path=None)
    base.save_pretrained(folder)
    with pytest.warns(UserWarning, match="holds both a model and an adapter.*pass adapter="):
        assert_runs_as(load(folder), base)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_runs_as(load(folder, adapter=folder), merged(model))


def test_what_cannot_take_an_adapter_is_refused(saved, tmp_path):
    base, model, folder, adapter = saved
    gguf_models.write(tmp_path / "model.gguf", base)
    tensors = published_tensors(base, SMALLEST)
    up = "model.layers.0.mlp.up_proj.weight"
    tensors |= {up: tensors[up].to(torch.float8_e4m3fn), f"{up}_scale": torch.ones(1)}
    fp8 = published_config(SMALLEST) | {"quantization_config": {"quant_method": "fp8"}}
    for source, message in (
        (tmp_path / "model.gguf", "into a GGUF file"),
        (publish(tmp_path / "fp8", fp8, only=tensors), re.escape(f"{up}, which is quantised")),
        (model, "has an adapter already"),
        (adapter, "has an adapter already"),
    ):
        with pytest.raises(ValueError, match=message):
            load(source, adapter=adapter)
    with pytest.raises(TypeError, match="adapter must be a folder or a Hub name"):
        load(folder, adapter=model)
    with pytest.raises(FileNotFoundError, match=r"has no adapter_config\.json"):
        load(folder, adapter=folder)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="never loaded"):
        load(adapter)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.IA3Config(), "IA3"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[1]), "ALoraLinearVariant"),
    ],
)
def test_other_methods_in_memory_are_refused(config, message):
    with pytest.raises(ValueError, match=message):
        load(peft.get_peft_model(build(), config))
