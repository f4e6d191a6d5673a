"""Generating from quantised weights: made while loading, or read from GGUF files."""

import copy
import io
import runpy
import struct
import sys

import gguf
import pytest
import torch
import transformers
from gguf_models import llama_quantize, vocabulary, with_weights_of, write
from mock_hub import REPO, mock_hub
from models import FAMILIES, SMALLEST, VOCABULARY, byte_tokenizer, their_logits, their_tokens, token_ids
from rich.console import Console
from support import DEVICE, DTYPES, GPU, ROOT, SMOLLM, kernels

import fusewright as fw
from fusewright.bench.shapes import SHAPES, random_model, shape
from fusewright.cli import main
from fusewright.llm.loader import weights as loader_weights
from fusewright.llm.models import llama
from fusewright.testing import Difference

PATHS = [
    "reference",
    pytest.param("triton", marks=pytest.mark.kernels),
    pytest.param("webgpu", marks=[pytest.mark.webgpu, pytest.mark.slow]),
]
TEXT = "Hello,  wörld 12345!\n\n\tIt's 🙂 x=3.14 <|im_end|> 日本語 I'M  "


def tiny(settings=SMALLEST):
    return random_model(settings, torch.float32, "cpu")


def wide(family, **more):
    """Whose rows hold whole blocks of the K types."""
    return tiny(shape(family, 256, 256, 1, 4, 2, VOCABULARY, max_position_embeddings=1024, **more))


def as_quantized(model, format):
    """With the weights that loading it in this format would leave."""
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            chosen = format if "layers" in name else "int8"
            packed = fw.quantize(weight, chosen, group_size=2**13 if chosen == "fp8" else 64)
            weight.data = fw.dequantize(packed, weight.dtype)
    return model


def assert_matches(path, source, model, *, batch=False, **options):
    llm = fw.load(source, device="webgpu" if path == "webgpu" else DEVICE, dtype="float32", **options)
    watch = {"triton": lambda: kernels("dequantize_kernel", "quantized_linear_kernel")}.get(path)
    with watch() if watch else fw.backend("auto" if path == "webgpu" else path):
        assert llm.backend == path
        ours, prompts = llm.logits(token_ids(19), prefill=18), [token_ids(1), token_ids(3, seed=1)]
        if batch:
            got = [c.token_ids for c in llm.generate_batch(prompts, max_new_tokens=2)]
            assert got == [their_tokens(model, prompt, 2) for prompt in prompts]
    torch.testing.assert_close(ours, their_logits(model, token_ids(19)), rtol=0, atol=1e-4)
    return llm


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("family", "format"), [("llama-biased", "int4"), ("qwen3", "int8"), ("qwen2", "fp8")]
)
def test_quantising_while_loading(family, format, path):
    model = tiny({**FAMILIES[family], "num_hidden_layers": 1})
    rounded, before = as_quantized(copy.deepcopy(model), format), copy.deepcopy(model.state_dict())
    llm = assert_matches(path, model, rounded, batch=format == "int4", quantize=format)
    assert llm.weight_bytes < 0.45 * sum(weight.nbytes for weight in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("name", "format", "rows"),
    [
        ("tiny", "int4", 3),
        pytest.param("qwen2.5-1.5b", "int8", 8, marks=pytest.mark.gpu),
        pytest.param("smollm2-135m", "int4", 16, marks=pytest.mark.gpu),
    ],
)
def test_a_16_bit_batch_picks_the_best_tokens(name, format, rows):
    settings = {**SHAPES.get(name, FAMILIES["llama-biased"]), "num_hidden_layers": 1 + GPU}
    model = random_model({**settings, "vocab_size": 5000 if GPU else VOCABULARY}, DTYPES[-1], DEVICE)
    prompts = [token_ids(1 + i % 2 * 3, seed=i) for i in range(rows)]
    with kernels("quantized_linear_kernel", "rms_norm_kernel"):
        llm = fw.load(model, device=DEVICE, dtype=DTYPES[-1], quantize=format)
        completions = llm.generate_batch(prompts, max_new_tokens=100 if GPU else 2)
    rounded = as_quantized(model.float(), format)
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = their_logits(rounded, prompt + completion.token_ids[:-1])[len(prompt) - 1 :]
        chosen = logits.gather(1, torch.tensor(completion.token_ids)[:, None])[:, 0]
        assert (logits.amax(1) - chosen).max() < 0.1 * logits.std()


@pytest.mark.kernels
def test_the_fused_step_in_16_bits():
    model = random_model({**FAMILIES["llama-biased"], "num_hidden_layers": 1}, dtype := DTYPES[-1], "cpu")
    exact, ids = as_quantized(copy.deepcopy(model).double(), "int4"), token_ids(12)
    with kernels("dequantize_kernel", "quantized_linear_kernel"):
        ours = fw.load(model, device=DEVICE, dtype=dtype, quantize="int4").logits(ids, prefill=10).to(dtype)
    plain = their_logits(copy.deepcopy(exact).to(dtype), ids)
    assert (difference := Difference.between("logits", ours, plain, their_logits(exact, ids))).ok, difference


def test_the_example_compares_formats(tmp_path, monkeypatch, capsys):
    (model := wide("llama")).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    file = write(tmp_path / "exact.gguf", model, lambda _: "F32")
    monkeypatch.setenv("FUSEWRIGHT_KEEP_PACKED", "0")  # so that what the example sets is undone
    monkeypatch.setattr(sys, "argv", ["", str(file), "--model", str(tmp_path), "--tokens", "40"])
    runpy.run_path(str(ROOT / "examples" / "compare_formats.py"), run_name="__main__")
    divergence = {row[0]: float(row[2]) for row in map(str.split, capsys.readouterr().out.splitlines()[2:])}
    assert divergence["exact.gguf"] == 0 and 10 * divergence["int8"] < divergence["int4"]


def test_progress_is_shown_on_a_terminal(monkeypatch):
    monkeypatch.setattr(loader_weights, "Console", lambda **_: Console(file=shown, force_terminal=True))
    shown = io.StringIO()
    fw.load(tiny(), device="cpu", quantize="int8")
    assert "Loading weights" in shown.getvalue() and "100%" in shown.getvalue()


@pytest.mark.gpu
def test_the_gpu_never_holds_the_unquantised_model():
    model = random_model(shape("llama", 2048, 8192, 8, 16, 4, 32_000), torch.bfloat16, DEVICE).cpu()
    torch.cuda.reset_peak_memory_stats()
    before, llm = torch.cuda.memory_allocated(), fw.load(model, quantize="int4")
    assert torch.cuda.max_memory_allocated() - before < llm.weight_bytes + 400 * 2**20 < 900 * 2**20


@pytest.mark.parametrize("path", PATHS)
def test_every_type_mixed_in_one_layer(path, tmp_path):
    kinds = {
        "token_embd": "Q5_1",
        "attn_q": "Q4_K",
        "attn_k": "BF16",
        "attn_v": "Q6_K",
        "attn_output": "Q4_0",
    }
    kinds |= {"ffn_gate": "Q5_K", "ffn_up": "Q8_0", "ffn_down": "Q5_0", "output": "Q4_1"}
    model = wide("llama", tie_word_embeddings=False)
    file = write(tmp_path / "mixed é.GGUF", model, lambda name: kinds[name.split(".")[-2]])
    assert (
        assert_matches(path, file, with_weights_of(file, model)[0]).weight_bytes < 1.3 * file.stat().st_size
    )


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("family", "kind", "holds"),
    [
        ("llama", "Q4_K_M", "Q4_K Q6_K"),
        ("qwen2", "Q5_K_M", "Q5_K Q6_K"),
        ("qwen3", "Q6_K", "Q6_K"),
        ("llama", "Q2_K", "Q2_K Q3_K"),
        *[
            ("llama", kind, kind)
            for kind in ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "BF16", "IQ4_NL", "IQ4_XS")
        ],
    ],
    ids=str,
)
def test_files_made_by_llama_cpp(family, kind, holds, tmp_path):
    model = wide(family, **{"head_dim": 128} if family == "qwen3" else {})
    file = llama_quantize(
        write(tmp_path / "whole.gguf", model, **vocabulary(byte_tokenizer(), "gpt-2")), kind
    )
    rounded, kinds = with_weights_of(file, model)
    llm = assert_matches("triton" if GPU else "reference", file, rounded)
    assert (
        set(holds.split()) <= kinds
        and llm.tokenizer(TEXT)["input_ids"] == byte_tokenizer()(TEXT)["input_ids"]
    )
    original = their_logits(model, token_ids(19))  # a wrong order of channels would be far off
    assert (their_logits(rounded, token_ids(19)) - original).norm() < (
        0.6 if kind == "Q2_K" else 0.3
    ) * original.norm()


@pytest.mark.llama_cpp
def test_the_rarer_types_give_llama_cpps_values_and_say_what_they_cost(tmp_path):
    model = wide("llama", tie_word_embeddings=False)
    whole = write(tmp_path / "whole.gguf", model, **vocabulary(byte_tokenizer(), "gpt-2"))
    kinds = {"attn_q": "iq3_s", "attn_k": "mxfp4", "attn_v": "tq1_0", "ffn_up": "tq2_0", "ffn_down": "q1_0"}
    options = [word for name, kind in kinds.items() for word in ("--tensor-type", f"{name}={kind}")]
    file = llama_quantize(whole, "Q8_0", *options)
    rounded = with_weights_of(llama_quantize(file, "F32"), model)[0]
    with pytest.warns(match=r"its IQ3_S, Q1_0, TQ1_0 tensors .* grow by \d\d%, from 0.0 to 0.1 MiB"):
        assert_matches("triton" if GPU else "reference", file, rounded)


@pytest.mark.parametrize("family", ["llama-llama3", "llama-yarn", "llama-linear", "llama-biased", "qwen2"])
def test_config_and_rope_scaling_come_from_the_file(family, tmp_path):
    model = tiny(FAMILIES[family])
    rope, more = model.config.rope_parameters, {}
    if rope["rope_type"] in ("yarn", "linear"):
        more = {"type": rope["rope_type"], "factor": 4.0, "original_context_length": 256}
    if rope["rope_type"] == "llama3":
        plain = 5000.0 ** -torch.arange(0, 1, 1 / 8)
        divisors = plain / torch.tensor(llama.build_spec(model.config).ropes[0].inv_freq)
        model.add_module("rope_freqs", torch.nn.ParameterDict({"weight": divisors}))
    file = write(tmp_path / "m.gguf", model, "F32", **{f"llama.rope.scaling.{k}": v for k, v in more.items()})
    llm = fw.load(file, device="cpu")
    assert llm.tokenizer is None and llm.dtype == torch.float32
    torch.testing.assert_close(
        llm.logits(ids := token_ids(99), prefill=99), their_logits(model, ids), rtol=0, atol=1e-4
    )


def test_a_file_on_the_hub_in_parts_and_on_the_command_line(tmp_path, capsys):
    file = write(
        tmp_path / "m.gguf",
        tiny({**SMALLEST, "intermediate_size": 64}),
        "Q8_0",
        **vocabulary(byte_tokenizer(), "gpt-2"),
    )
    text = fw.load(file, device="cpu").generate([{"role": "user", "content": "Hi"}], max_new_tokens=5).text
    whole = gguf.GGUFReader(file)
    parts = gguf.GGUFWriter(tmp_path / "part.gguf", "llama", split_max_tensors=7)
    for name, field in list(whole.fields.items())[4:]:
        parts.add_key_value(name, field.contents(), *field.types)
    for tensor in whole.tensors:
        parts.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    parts.write_header_to_file(), parts.write_kv_data_to_file(), parts.write_tensors_to_file(), parts.close()
    with mock_hub(tmp_path / "cache") as hub:
        hub.publish({part.name: part.read_bytes() for part in tmp_path.glob("part-*")})
        assert (
            main(["generate", f"{REPO}/part-00001-of-00002.gguf", "Hi", "--max-new-tokens=5", "--device=cpu"])
            == 0
        )
    assert capsys.readouterr().out == text + "\n"
    with pytest.raises(ValueError, match="one of 2 parts; give the one"):
        fw.load(tmp_path / "part-00002-of-00002.gguf")
    with pytest.raises(ValueError, match="quantize must be None for a file that is already quantised"):
        fw.load(file, quantize="int4")
    with pytest.raises(ValueError, match=r"to load a GGUF file, name it: .*m\.gguf"):
        fw.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="neither a file nor owner/repository"):
        fw.load(tmp_path / "absent.gguf")


def after(raw, key, skipped, new):
    start = raw.index(key) + len(key) + skipped
    return raw[:start] + new + raw[start + len(new) :]


HUGE = struct.pack("<Q", 2**61)
DAMAGE = {
    "is not a GGUF file": lambda raw: b"",
    "Git LFS pointer": lambda raw: b"version https://git-lfs.github.com/spec/v1",
    "is truncated.*it has 20 bytes": lambda raw: raw[:20],
    "is truncated.*it has 2,000 bytes": lambda raw: raw[:2000],
    "is truncated": lambda raw: raw[:-100],
    "its version is 9": lambda raw: after(raw, b"GGUF", 0, b"\x09"),
    "claims 2,305,843,009,213,693,952 tensors": lambda raw: after(raw, b"GGUF", 4, HUGE),
    "claims an array of": lambda raw: after(raw, b"ggml.tokens", 8, HUGE),
    "header is damaged": lambda raw: after(raw, b"ggml.tokens", 16, HUGE),
    "header (is damaged|that cannot be read)": lambda raw: after(raw, b"token_embd.weight", 4, HUGE),
    "block_count must be from 1 to 4096": lambda raw: after(raw, b"block_count", 4, b"\xff\xff\xff\x7f"),
    "unsupported architecture 'gemma'": lambda raw: after(raw, b"architecture", 12, b"gemma"),
    "unsupported type I8": lambda raw: after(raw, b"token_embd.weight", 20, b"\x18"),
    "99.* is not a valid GGMLQuantizationType": lambda raw: after(raw, b"token_embd.weight", 20, b"\x63"),
    "missing the weight model.norm.weight": lambda raw: raw.replace(b"output_norm", b"output_nohm"),
    "pre-tokenizer is 'gpt-9'.*tokenizer=": lambda raw: raw.replace(b"gpt-2", b"gpt-9"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_is_refused_with_the_cause(cause, tmp_path):
    model = tiny({**SMALLEST, "intermediate_size": 64})
    file = write(tmp_path / "m.gguf", model, "Q8_0", **vocabulary(byte_tokenizer(), "gpt-2"))
    file.write_bytes(DAMAGE[cause](file.read_bytes()))
    with pytest.raises(ValueError, match=cause):
        fw.load(file, device="cpu")


@pytest.mark.llama_cpp
@pytest.mark.hub
def test_smollm2_as_llama_cpp_quantises_it(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    whole = write(tmp_path / "whole.gguf", model, **vocabulary(tokenizer, "smollm"))
    question = [{"role": "user", "content": "What is the capital of France?"}]
    asked = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    for kind in ("Q8_0", "Q4_K_M"):
        llm = fw.load(file := llama_quantize(whole, kind), dtype="float32")
        answer, rounded = llm.generate(question, max_new_tokens=8), with_weights_of(file, model)[0]
        assert answer.text.startswith("The capital of France is Paris.")
        assert answer.token_ids == their_tokens(rounded, asked, 8)
    ids = llm.tokenizer(TEXT)["input_ids"]
    assert ids == tokenizer(TEXT)["input_ids"] and llm.tokenizer.decode(ids) == TEXT
    want = their_logits(rounded, ids)
    torch.testing.assert_close(llm.logits(ids, prefill=len(ids) - 1), want, rtol=0, atol=2e-3)
