"""PEFT models whose adapters are far from doing nothing."""

import copy

import pytest
import torch
from models import their_logits, token_ids

peft = pytest.importorskip("peft")

IDS = token_ids(24)


@torch.no_grad()
def train(model, seed=1):
    """Move whatever is trainable, as an optimizer would."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(0.03 * torch.randn(parameter.shape, generator=generator).to(parameter))
    return model


def adapt(base, **options):
    """A copy of `base`."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **options})
    return train(peft.get_peft_model(copy.deepcopy(base), config)).eval()


def merged(model):
    return copy.deepcopy(model).merge_and_unload()


def logits(llm):
    return llm.logits(IDS, prefill=len(IDS) - 1)


def assert_runs_as(llm, model, atol=1e-4):
    torch.testing.assert_close(logits(llm), their_logits(model, IDS), rtol=0, atol=atol)


def assert_differ(one, other):
    assert (their_logits(one, IDS) - their_logits(other, IDS)).abs().max() > 1e-2
