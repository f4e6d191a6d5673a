"""Drafters whose mistakes a test chooses."""

from itertools import repeat

from models import VOCABULARY

from fusewright.llm.engine.lookup import LookupDrafter

SAMPLED = {
    "temperature": 0.9,
    "top_p": 0.9,
    "seed": 5,
    "repetition_penalty": 1.3,
    "presence_penalty": 0.4,
    "frequency_penalty": 0.3,
}


class Oracle(LookupDrafter):
    """It knows each whole text, and spoils every position that `wrong_every` divides."""

    def __init__(self, texts, wrong_every):
        self.texts, self.wrong_every = texts, wrong_every

    def acceptance(self, state, request):
        return repeat(1.0)

    def propose(self, jobs):
        return [self._draft(request.tokens, count) for _, request, count in jobs]

    def _draft(self, tokens, count):
        text = next(text for text in self.texts if text[: len(tokens)] == tokens)
        ahead = enumerate(text[len(tokens) :][:count], len(tokens))
        return [token if at % self.wrong_every else (token + 1) % VOCABULARY for at, token in ahead]


def make_drafts_free(llm):
    """A tiny model's steps are too cheap for drafts to pay. Returns its speculator."""
    speculator = llm._frontend.engine().loop.speculator
    speculator._verifier.step_cost = lambda rows, drafts: 1.0
    for drafter in speculator.drafters:
        drafter.cost = 0.0
    return speculator


def use_oracle(llm, texts, wrong_every):
    make_drafts_free(llm).drafters = [Oracle(texts, wrong_every)]
    return llm
