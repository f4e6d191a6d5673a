"""Mixtures of experts in the fused decode step, the verifying step and prefill."""

import copy

import pytest
import torch
from drafts import make_drafts_free, use_oracle
from models import MOE_FAMILIES, VOCABULARY, build, shallow, their_logits, their_tokens, token_ids
from mtp_model import draft_logits
from support import DEVICE, GPU, kernels

import fusewright as fw
from fusewright.bench.mtp_head import add_mtp_head
from fusewright.bench.shapes import MOE_SHAPES, random_model
from fusewright.llm.backends import mtp

pytestmark = pytest.mark.kernels
gpu = pytest.mark.gpu

ONE_TOKEN = ("route_kernel", "expert_gate_up_kernel", "expert_down_kernel")
GROUPED = ("route_kernel", "grouped_gemm_kernel", "combine_kernel")
# As in the published models, whose shared expert is one more slot of the same launches.
ALIKE = MOE_FAMILIES["qwen3_5_moe"] | {"shared_expert_intermediate_size": 40}
MODELS = MOE_FAMILIES | {"qwen3_5_moe-alike": ALIKE}


def every_model(*names):
    """The interpreter takes only those that are named."""
    return pytest.mark.parametrize("name", [n if n in names else pytest.param(n, marks=gpu) for n in MODELS])


def runner_of(llm):
    return llm._frontend.engine().loop.runner


def assert_logits_match(model, ids, prefill):
    with kernels(*ONE_TOKEN, *GROUPED):
        ours = fw.load(model, device=DEVICE, dtype="float32").logits(ids, prefill=prefill)
    torch.testing.assert_close(ours, their_logits(model, ids), rtol=0, atol=1e-4)


def assert_logprobs_match(model, prompts, completions, tolerance=2e-4):
    for prompt, done in zip(prompts, completions, strict=True):
        exact = their_logits(model, prompt + done.token_ids[:-1])[len(prompt) - 1 :].log_softmax(1)
        exact = exact.gather(1, torch.tensor(done.token_ids)[:, None])[:, 0]
        assert done.logprobs == pytest.approx(exact.tolist(), abs=tolerance)


@pytest.mark.parametrize("name", MODELS)
def test_prefill_and_one_row(name):
    assert_logits_match(build(MODELS[name]), token_ids(200 if GPU else 24), prefill=150 if GPU else 23)


def test_gpt_oss_clamps_and_a_sink_may_take_everything():
    model = build(MODELS["gpt_oss"] | {"max_position_embeddings": 2048})
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj.data *= 6
        layer.mlp.experts.down_proj.data /= 20
        layer.self_attn.sinks.data[:3] = torch.tensor([200.0, -200.0, 6.0])
    # On a GPU, long enough for several splits, and for a prompt that would take the `attention` op.
    assert_logits_match(model, token_ids(1100 if GPU else 6), prefill=1090 if GPU else 5)


@every_model("qwen3_5_moe", "gemma4_moe")
def test_batches_with_vacant_rows(name):
    model = build(MODELS[name])
    for count in (3, 11, 40) if GPU else (3,):
        prompts = [token_ids(1 + 7 * GPU * seed, seed) for seed in range(count)]
        with kernels(*GROUPED):
            llm = fw.load(model, device=DEVICE)
            answers = llm.generate_batch(prompts, max_new_tokens=9 if GPU else 1, logprobs=0)
        assert_logprobs_match(model, prompts, answers)


@every_model("gpt_oss")
def test_verifying_steps(name):
    model, count = build(MODELS[name]), 60 if GPU else 5
    for prompts in [[token_ids(1)], [token_ids(140), token_ids(3, seed=1)]][: 1 + GPU]:
        texts = [prompt + their_tokens(model, prompt, count) for prompt in prompts]
        with kernels("verify_attention_kernel", *GROUPED):
            llm = use_oracle(fw.load(model, device=DEVICE, speculate="lookup"), texts, 7)
            answers = llm.generate_batch(prompts, max_new_tokens=count, logprobs=0)
        assert_logprobs_match(model, prompts, answers)
        assert all(done.steps < count / 2 for done in answers)


def test_an_mtp_head_with_experts(monkeypatch):
    model, seen, propose = add_mtp_head(build(ALIKE)), [], mtp.MTPDrafter.propose

    def watched(self, jobs):
        seen.append((list(jobs[0].request.tokens), (drafts := propose(self, jobs))[0]))
        return drafts

    monkeypatch.setattr(mtp.MTPDrafter, "propose", watched)
    monkeypatch.setattr(
        mtp.MTPDrafter, "acceptance", lambda self, state, request: [1.0] * 2 * (len(request.tokens) > 1)
    )
    with kernels("mtp_append_kernel", *ONE_TOKEN, *GROUPED):
        llm = fw.load(model, device=DEVICE, speculate="mtp")
        make_drafts_free(llm)
        done = llm.generate(token_ids(1), max_new_tokens=20 if GPU else 3)
    assert done.token_ids == their_tokens(model, token_ids(1), len(done.token_ids)) and seen
    for tokens, drafts in seen:
        assert drafts == draft_logits(model, tokens, len(drafts)).argmax(1).tolist()


@pytest.mark.parametrize(
    ("name", "quantize"), [("gpt_oss", "int4"), pytest.param("qwen3_5_moe-alike", "fp8", marks=gpu)]
)
def test_quantised_experts_agree_with_the_pytorch_path(name, quantize):
    model, ids = build(MODELS[name]), token_ids(4)
    with kernels(*ONE_TOKEN, *GROUPED):
        ours = fw.load(model, device=DEVICE, dtype="float32", quantize=quantize).logits(ids, prefill=3)
    with fw.backend("reference"):
        theirs = fw.load(model, device=DEVICE, dtype="float32", quantize=quantize).logits(ids, prefill=3)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    ["qwen3_moe", *[pytest.param(n, marks=gpu) for n in ("gemma4_moe", "gpt_oss", "qwen3_5_moe-alike")]],
)
def test_a_short_prompt_in_16_bits_takes_the_prefill_graph(name):
    model, prompts = (
        build(MODELS[name], torch.float16),
        [token_ids(n, n) for n in (9, 40, 150)[: 1 + 2 * GPU]],
    )
    with kernels(*GROUPED):
        llm = fw.load(model, device=DEVICE, dtype=model.dtype)
        answers = [llm.generate(prompt, max_new_tokens=1, logprobs=0) for prompt in prompts]
        assert 64 in runner_of(llm)._compiled_prefills
    assert_logprobs_match(model.float(), prompts, answers, tolerance=0.05)


def test_a_layer_of_experts_takes_one_launch_more_than_a_dense_one():
    def num_launches(settings):
        with fw.backend("triton"):
            return len(runner_of(fw.load(build(settings), device=DEVICE))._graph(1, False).launches)

    dense = num_launches(MODELS["qwen3_moe"] | {"mlp_only_layers": [0, 1]})
    assert num_launches(MODELS["qwen3_moe"]) == dense + 2
    assert num_launches(MODELS["qwen3_5_moe"]) == num_launches(ALIKE) + 2 * 2


def test_more_tokens_cost_more_experts():
    from fusewright.llm.backends.cuda import cost

    with fw.backend("triton"):
        model = runner_of(fw.load(build(MODELS["qwen3_moe"]), device=DEVICE)).model
    expert_bytes = 2 * 3 * 40 * model.spec.hidden_size * 4  # of both layers
    assert model.active_bytes(1) == pytest.approx(model.nbytes - 4 * expert_bytes)
    assert model.active_bytes(2) == pytest.approx(model.nbytes - 6 * (4 / 6) ** 2 * expert_bytes)
    with fw.backend("triton"):
        all_chosen = runner_of(
            fw.load(build(MODELS["qwen3_moe"] | {"num_experts_per_tok": 6}), device=DEVICE)
        ).model
    assert cost.step_cost(model, 1, 0) == 1 and cost.step_cost(model, 4, 0) > cost.step_cost(all_chosen, 4, 0)


@gpu
@pytest.mark.parametrize("name", MOE_SHAPES)
def test_bfloat16_at_real_widths_is_as_near_to_float32_as_transformers_own(name):
    """A near tie in a router may go either way, so the positions' median is compared."""
    fewer = {"num_local_experts": 8} if name == "gpt-oss-20b" else {"num_experts": 32}
    model = random_model(shallow(MOE_SHAPES[name], VOCABULARY) | fewer, torch.bfloat16, DEVICE)
    ids = token_ids(700)
    exact = their_logits(copy.deepcopy(model).float(), ids).log_softmax(1)

    def kl(logits):
        return (exact.exp() * (exact - logits.float().log_softmax(1))).sum(1)

    with kernels(*ONE_TOKEN, *GROUPED):
        ours, theirs = (
            kl(fw.load(model, device=DEVICE).logits(ids, prefill=600)),
            kl(their_logits(model, ids)),
        )
    for part in (slice(600), slice(600, None)):
        assert 0 < ours[part].median() < 1.5 * theirs[part].median()
