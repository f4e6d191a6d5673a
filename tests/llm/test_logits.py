"""Our logits against transformers', through prefill and the decode step."""

import copy
import dataclasses

import pytest
import torch
from models import (
    FAMILIES,
    OLMO_2_1B,
    SMALLEST,
    VOCABULARY,
    build,
    shallow,
    small_chunks,
    their_logits,
    token_ids,
)
from support import DEVICE, DTYPES, GPU, kernels

import fusewright as fw
from fusewright.bench.check import poisoned_outputs
from fusewright.bench.shapes import SHAPES, random_model, shape
from fusewright.testing import Difference

DECODE_KERNELS = ("decode_attention_kernel", "gate_up_swiglu_kernel", "linear_kernel")
# Of the families whose layers take further kernels. These also run in 16 bits, and in every GEMM.
OWN_KERNELS = {
    "qwen3_5": ["gated_delta_step_kernel"],
    "gemma4": ["embed_per_layer_kernel", "add_norm_kernel", "cap_logits_kernel"],
    "lfm2": ["short_conv_step_kernel"],
    "olmo2": ["joint_qk_norm_kernel", "add_norm_kernel"],
}


def own_kernels(model):
    return OWN_KERNELS.get(model.config.model_type.removesuffix("_text"), ())


def assert_matches(model, ids, prefill):
    llm = fw.load(model, device=DEVICE, dtype=model.dtype)
    if llm.backend == "triton":
        watch = kernels(*DECODE_KERNELS, *own_kernels(model), *["rope_append_kernel"] * (prefill > 0))
    else:
        watch = poisoned_outputs()  # a fresh cache is full of NaN either way
    with watch:
        ours = llm.logits(ids, prefill=prefill)
    assert (ours.dtype, ours.device.type) == (torch.float32, "cpu")
    exact = their_logits(copy.deepcopy(model).double(), ids)
    difference = Difference.between("logits", ours.to(model.dtype), their_logits(model, ids), exact)
    assert difference.ok, difference


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family, path):
    assert_matches(build(FAMILIES[family]), token_ids(80 if GPU else 36), prefill=34)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("family", ["llama-biased", "mistral", "qwen3", *OWN_KERNELS])
def test_16_bit(family, dtype, path):
    # A delta head's first output is (q · k) v, which is then normalised. With seed 0, one head's q and k have
    # a cosine of 0.0007, less than bfloat16 resolves, so that token's error is luck in any implementation.
    ids = token_ids(70, seed=4 if family == "qwen3_5" else 0)
    assert_matches(build(FAMILIES[family], dtype), ids, prefill=68)


@pytest.mark.kernels
@pytest.mark.parametrize("short", [True, False])
def test_either_side_of_a_short_prompt(short, monkeypatch):
    from fusewright.llm.backends.cuda import projections

    model, ids = build({**FAMILIES["llama-biased"], "num_hidden_layers": 1}, DTYPES[-1]), token_ids(67)
    work = 2 * 66 * model.config.hidden_size * model.config.intermediate_size
    monkeypatch.setattr(projections, "MAX_SHORT_PREFILL_WORK", work if short else work - 1)
    assert_matches(model, ids, prefill=66)
    with kernels("swiglu_kernel" if not short else "gate_up_swiglu_kernel") as names:
        fw.load(model, device=DEVICE, dtype=model.dtype).logits(ids[:66], prefill=66)
    assert ("swiglu_kernel" in names) != short


@pytest.mark.kernels
@pytest.mark.parametrize(
    "family",
    ["mistral", "qwen3_5", "olmo2", *[pytest.param(f, marks=pytest.mark.gpu) for f in ("gemma3", "lfm2")]],
)
def test_a_prefill_graph(family):
    model = build(FAMILIES[family], torch.float16)
    llm = fw.load(model, device=DEVICE, dtype=model.dtype)
    for prompts in (
        [token_ids(40), token_ids(3, seed=1)],
        [token_ids(9, seed=2)],
    ):  # the second leaves rows stale
        with fw.backend("triton"):
            completions = llm.generate_batch(prompts, max_new_tokens=1, logprobs=5)
            assert 64 in llm._frontend.engine().loop.runner._compiled_prefills
        for prompt, done in zip(prompts, completions, strict=True):
            exact = their_logits(copy.deepcopy(model).double(), prompt)[-1].log_softmax(0)
            assert done.top_logprobs[0] == pytest.approx(
                {t: exact[t].item() for t in done.top_logprobs[0]}, abs=0.02
            )


@pytest.mark.kernels
@pytest.mark.parametrize(
    "settings", [SMALLEST, pytest.param(FAMILIES["qwen3_5"], marks=pytest.mark.gpu)], ids=["llama", "qwen3_5"]
)
def test_a_cleared_prefill_graph_writes_to_no_page(settings):
    llm = fw.load(build(settings, torch.float16), device=DEVICE, dtype=torch.float16, prefix_caching=True)
    with fw.backend("triton"):
        first = llm.generate(token_ids(130), max_new_tokens=1, logprobs=5)
        llm.warmup()
        second = llm.generate(token_ids(130), max_new_tokens=1, logprobs=5)
    assert second.cached_tokens == 128
    assert second.top_logprobs[0] == pytest.approx(first.top_logprobs[0], abs=0.01)


@pytest.mark.parametrize("prefill", [0, 1])
@pytest.mark.parametrize(
    "settings", [SMALLEST, FAMILIES["qwen3_5"], FAMILIES["lfm2"]], ids=["llama", "qwen3_5", "lfm2"]
)
def test_from_the_first_position(settings, prefill, path):
    assert_matches(build(settings), token_ids(3), prefill)


def test_longrope_within_its_original_context(path):
    assert_matches(build(FAMILIES["phi3"]), token_ids(32), prefill=31)


def assert_batch_matches(model, rows, tolerance, **options):
    """Against the reference path, through the top log-probabilities of each row's first token."""
    llm = fw.load(model, device=DEVICE, dtype=model.dtype, **options)
    prompts = [token_ids(1 + 2 * (row < 2), seed=row) for row in range(rows)]
    with kernels("decode_attention_kernel", *own_kernels(model)):
        ours = llm.generate_batch(prompts, max_new_tokens=1, logprobs=3)
    with fw.backend("reference"):
        theirs = llm.generate_batch(prompts, max_new_tokens=1, logprobs=3)
    values = [[list(c.top_logprobs[0].values()) for c in completions] for completions in (ours, theirs)]
    torch.testing.assert_close(*values, rtol=0, atol=tolerance)


@pytest.mark.kernels
@pytest.mark.parametrize("family", [*OWN_KERNELS, "granite"])
@pytest.mark.parametrize(
    ("rows", "quantize"),
    [
        (1, "int8"),
        (3, None),
        *[pytest.param(*case, marks=pytest.mark.slow) for case in [(3, "int4"), (17, None), (17, "int4")]],
    ],
)
def test_every_kind_of_layer_in_every_gemm(family, rows, quantize):
    assert_batch_matches(build(FAMILIES[family], torch.float16), rows, 2e-2, quantize=quantize)


def test_far_positions_with_many_tiles_a_split(path):
    assert_matches(build({**SMALLEST, "rope_theta": 1234.5}, torch.float16), token_ids(502), prefill=500)


@pytest.mark.parametrize("window", [None, 1, 12])
def test_a_prompt_in_chunks(window, path, monkeypatch):
    small_chunks(monkeypatch, 17)
    assert_matches(
        build({**SMALLEST, "model_type": "mistral", "sliding_window": window}), token_ids(41), prefill=40
    )


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(1, 1, 2), (2, 1, 80), (1, 1, 256), (20, 1, 8)])
def test_unusual_heads(heads, kv_heads, size, path):
    settings = shape("qwen3", 50, 33, 1, heads, kv_heads, VOCABULARY, head_dim=size)
    assert_matches(build(settings, DTYPES[-1]), token_ids(6), prefill=4)


def test_float16_scores_do_not_overflow(path):
    model = build({**SMALLEST, "model_type": "qwen2"}, torch.float16)
    attention = model.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        projection.bias.data.fill_(300)
    assert_matches(model, token_ids(6), prefill=4)


WIDTHS = SHAPES | {
    "gemma-3-1b": shape("gemma3_text", 1152, 6912, 26, 4, 1, 262_144, sliding_window=512),
    "olmo-2-1b": OLMO_2_1B,
    "phi-4-mini": shape(
        "phi3", 3072, 8192, 32, 24, 8, 200_064, partial_rotary_factor=0.75, pad_token_id=None
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", WIDTHS)
def test_real_widths(name):
    model = random_model(shallow(WIDTHS[name]), torch.bfloat16, DEVICE)
    with fw.backend("triton"):
        assert_matches(model, token_ids(9000 if name == "qwen2.5-1.5b" else 2100), prefill=2060)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "quantize"), [(1, "int4"), (8, None), (64, None), (130, "int8")])
@pytest.mark.parametrize("name", ["qwen3.5-4b", "gemma-4-e2b", "olmo-2-1b"])
def test_batches_at_real_widths(name, rows, quantize):
    model = random_model(shallow(WIDTHS[name]), torch.float16, DEVICE)
    assert_batch_matches(model, rows, 4e-2, quantize=quantize)


@pytest.mark.gpu
def test_rope_holds_at_position_100_000():
    model = build(
        {**SMALLEST, "max_position_embeddings": 2**17, "model_type": "mistral", "sliding_window": 4}
    )
    ids, llm = token_ids(100_003), fw.load(model, device=DEVICE)
    with kernels(*DECODE_KERNELS):
        ours = llm.logits(ids, prefill=100_000)[-3:]
    with torch.no_grad():
        positions = torch.arange(len(ids) - 8, len(ids), device=DEVICE)[None]
        theirs = model(torch.tensor([ids[-8:]], device=DEVICE), position_ids=positions).logits[0, -3:]
    torch.testing.assert_close(ours, theirs.cpu(), rtol=0, atol=2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen2.5-1.5b", "qwen3-0.6b", "qwen3.5-4b", "gemma-4-e2b", "olmo-2-1b"])
def test_dependent_launch_changes_no_bit(name, monkeypatch):
    from fusewright.llm.backends.cuda import decode

    target = decode.target_of(DEVICE)
    if not target.supports_pdl:
        pytest.skip("this GPU has no dependent launch")
    model = random_model(shallow(WIDTHS[name], 50_000), torch.bfloat16, DEVICE)
    prompts, results = [token_ids(20 + 90 * i, seed=i) for i in range(5)], []
    sampling = {"max_new_tokens": 300, "temperature": 1.0, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 0}
    for on in (True, False):
        monkeypatch.setattr(
            decode, "target_of", lambda _, on=on: dataclasses.replace(target, supports_pdl=on)
        )
        llm = fw.load(model)
        with kernels(*DECODE_KERNELS, "skinny_gemm_kernel"):
            texts = llm.generate(prompts[0], **sampling), llm.generate_batch(prompts, **sampling)
            results.append((llm.logits(prompts[3]), texts))
    assert torch.equal(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]
