"""A grammar's masks in the samplers, with a grammar that is no more than a table of them."""

import numpy as np
import pytest
import torch
from models import SMALLEST, build, live_pages, their_logits, token_ids
from support import DEVICE, GPU

import fusewright as fw
from fusewright.llm.backends import paged_kv

VOCABULARY = 151_669 if GPU else 261  # the last word of a mask is not full
SETTINGS = {**SMALLEST, "vocab_size": VOCABULARY}
LENGTH = 40 if GPU else 4


class Table:
    """Each step allows three random tokens, except that the first allows only the last, and the third any."""

    def __init__(self, seed, length=LENGTH):
        self.allowed, self.position = np.zeros((length, VOCABULARY), bool), 0
        for row in self.allowed[1:]:
            row[np.random.default_rng(seed := seed + 100).integers(1, VOCABULARY, 3)] = True
        self.allowed[0, -1] = self.allowed[2:3] = True

    @property
    def is_complete(self):
        return self.position == len(self.allowed)

    def accept(self, token):
        self.position += 1

    def mask(self):
        row = self.allowed[self.position]
        return None if row.all() else np.packbits(np.pad(row, (0, 99)), bitorder="little")


def run(llm, prompts, grammars, options):
    frontend = llm._frontend
    requests = [
        frontend.request(prompt, frontend.options({"max_new_tokens": LENGTH + 1, "ignore_eos": True, **more}))
        for prompt, more in zip(prompts, options, strict=True)
    ]
    for request, grammar in zip(requests, grammars, strict=True):
        request.grammar = grammar
    list(frontend.engine().run(requests))
    return requests


def assert_greedy(model, request, bias=0):
    """Among the allowed tokens, and with the model's own log-probabilities."""
    logits = their_logits(model, request.tokens[:-1])[request.prompt_length - 1 :]
    allowed = torch.tensor(True if request.grammar is None else request.grammar.allowed)
    assert request.output_tokens == (logits + bias).where(allowed, -torch.inf).argmax(1).tolist()
    for row, token, found in zip(logits.log_softmax(1), request.output_tokens, request.logprobs, strict=True):
        assert found.sampled == pytest.approx(row[token].item(), abs=1e-4)
        assert list(found.top) == [row.argmax()]


def test_only_allowed_tokens_are_drawn_and_other_rows_are_left_alone(path):
    llm = fw.load(model := build(SETTINGS), device=DEVICE)
    if path == "triton":
        llm._frontend.engine().loop.runner.queue_depth = 3  # as on a GPU
    bias = torch.zeros(VOCABULARY)
    bias[0] = 100
    greedy, hot = (
        {"temperature": 0, "logprobs": 1},
        {"temperature": 1e6, "top_k": 50, "top_p": 0.99, "seed": 0},
    )
    free, short, biased, sampled = run(
        llm,
        [token_ids(2, seed) for seed in range(4)],
        [None, Table(1, LENGTH - 2), Table(2), Table(3)],
        [greedy, greedy, {**greedy, "logit_bias": {0: 100}}, {**hot, "logit_bias": {0: 1e9}}],
    )
    assert_greedy(model, free)
    assert_greedy(model, short)
    assert_greedy(model, biased, bias)
    assert sampled.grammar.allowed[range(LENGTH), sampled.output_tokens].all()
    assert [r.finish_reason for r in (free, short, biased, sampled)] == ["length", "stop", "stop", "stop"]


def test_a_preempted_request_goes_on_in_its_grammar(path, monkeypatch):
    monkeypatch.setattr(paged_kv, "PAGE_SIZE", 16)
    llm = fw.load(model := build(SETTINGS), device=DEVICE)
    runner, starts = llm._frontend.engine().loop.runner, []
    runner.allocator.max_pages, prefill = 5 if GPU else 3, runner.prefill
    monkeypatch.setattr(
        runner, "prefill", lambda items: starts.extend(i.start for i in items) or prefill(items)
    )
    prompts, greedy = [token_ids(15, seed) for seed in range(2)], {"temperature": 0, "logprobs": 1}
    for request in run(llm, prompts, [Table(1), Table(2)], [greedy] * 2):
        assert_greedy(model, request)
    assert starts == [0, 0, 0] and live_pages(llm) == 0


@pytest.mark.kernels
def test_only_a_batch_with_a_grammar_is_split_and_its_masks_come_between(monkeypatch):
    from fusewright.llm.backends.cuda.runner import LaunchGraph

    events, grammar, run_graph = [], Table(0, 1), LaunchGraph.run
    mask = grammar.mask
    grammar.mask = lambda: events.append("mask") or mask()
    monkeypatch.setattr(LaunchGraph, "run", lambda self: events.append(len(self.launches)) or run_graph(self))
    with fw.backend("triton"):
        llm = fw.load(build(SETTINGS), device=DEVICE)
        for each in (None, grammar):
            run(llm, [[1]], [each], [{"max_new_tokens": 1}])
    whole = events[0]
    assert events == [whole, whole - 2, "mask", 2]
