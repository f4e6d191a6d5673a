"""Tiny seeded models on WebGPU."""

import copy

import torch
from models import SMALLEST, byte_tokenizer, their_logits

import fusewright as fw
from fusewright.bench.shapes import random_model
from fusewright.testing import Difference


def load(settings=SMALLEST, dtype=torch.float32, **options):
    model = random_model(settings, dtype, "cpu")
    return model, on_webgpu(model, **options)


def on_webgpu(model, **options):
    return fw.load(model, device="webgpu", **{"tokenizer": byte_tokenizer(), **options})


def engine_of(llm):
    return llm._frontend.model.model.engine


def spy(monkeypatch, owner, name, note):
    """A list that gains `note(*args)` at each call of the method."""
    notes, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (notes.append(note(*args)), method(*args))[1])
    return notes


def assert_matches(model, llm, ids, prefill):
    with engine_of(llm).watched() as names:
        ours = llm.logits(ids, prefill=prefill).to(model.dtype)
    exact = their_logits(copy.deepcopy(model).double(), ids)
    difference = Difference.between("logits", ours, their_logits(model, ids), exact)
    assert difference.ok and {"attention", "gemv", "decode_attention"} <= set(names), difference
    return names
