"""A real checkpoint. Set FUSEWRIGHT_TEST_MODEL to a folder that holds it to run without a network."""

import pytest
import torch
import transformers
from models import their_logits, their_tokens
from support import DEVICE, GPU, ROOT, SMOLLM, kernels, python

import fusewright as fw

pytestmark = pytest.mark.hub

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).to(DEVICE)


def test_greedy_float32_text_is_that_of_transformers(model):
    llm = fw.load(SMOLLM, dtype="float32")
    assert llm.backend == ("triton" if GPU else "reference")
    prompts = [
        [{"role": "user", "content": text}] for text in (QUESTION, "Write a short poem about 🙂 and tea.")
    ]
    ids = [llm.tokenizer.apply_chat_template(p, add_generation_prompt=True)["input_ids"] for p in prompts]
    prompts.append("Once upon a time")
    ids.append(llm.tokenizer(prompts[-1])["input_ids"])
    expected = [their_tokens(model, prompt, 32) for prompt in ids]
    completions = llm.generate_batch(prompts, max_new_tokens=32)
    assert [completion.token_ids for completion in completions] == expected
    assert [completion.text for completion in completions] == llm.tokenizer.decode(
        expected, skip_special_tokens=True
    )
    assert "".join(llm.stream(prompts[1], max_new_tokens=32)) == completions[1].text


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("prefill", "kernel"),
    [(1, "decode_attention_kernel"), (1023, "paged_attention_kernel"), (1024, "attention_kernel")],
)
def test_bfloat16_is_as_close_to_float32_as_transformers_own(model, prefill, kernel):
    llm = fw.load(SMOLLM, dtype="bfloat16")
    ids = llm.tokenizer(" ".join((ROOT / "LICENSE").read_text().split()))["input_ids"][:1024]
    exact = their_logits(model, ids).double().log_softmax(-1)
    with kernels(kernel):
        ours = llm.logits(ids, prefill=prefill)
    rounded = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16).to(DEVICE)
    our_kl, their_kl = (
        (exact.exp() * (exact - logits.double().log_softmax(-1))).sum(-1).mean()
        for logits in (ours, their_logits(rounded, ids))
    )
    print(f"mean KL from float32: ours {our_kl:.5f}, transformers in bfloat16 {their_kl:.5f}")
    assert our_kl <= 1.5 * their_kl


def test_the_command_answers():
    done = python("-m", "fusewright", "generate", SMOLLM, QUESTION)
    assert (done.returncode, done.stdout) == (0, "The capital of France is Paris.\n"), done.stderr
    assert f"{'triton' if GPU else 'reference'} path on" in done.stderr
