"""`load`'s `speculate` and `draft`."""

from dataclasses import dataclass
from typing import Any, cast

from fusewright.llm.backends.device import DeviceModel
from fusewright.llm.backends.mtp import MTPDrafter, MTPRunner
from fusewright.llm.backends.torch_runner import TorchRunner
from fusewright.llm.engine.drafters import ModelDrafter
from fusewright.llm.engine.lookup import LookupDrafter
from fusewright.llm.engine.runner import ModelRunner, Verifier
from fusewright.llm.engine.speculation import Drafter, Speculator
from fusewright.llm.loader.checkpoint import Checkpoint
from fusewright.runtime.checks import Checks

MODES = ("lookup", "mtp", "auto")

_check = Checks("load")


@dataclass(frozen=True)
class Speculation:
    lookup: bool = False
    draft: DeviceModel | None = None

    def speculator(self, model: DeviceModel, runner: ModelRunner) -> Speculator | None:
        """None if the runner cannot verify drafts, or nothing makes any."""
        if not isinstance(runner, TorchRunner):
            return None
        drafters: list[Drafter] = [LookupDrafter()] if self.lookup else []
        if model.weights.mtp is not None:
            drafters.append(MTPDrafter(cast(MTPRunner, runner)))
        if (draft := self.draft) is not None:
            vocab_size = min(each.weights.spec.vocab_size for each in (model, draft))
            draft_runner = cast(Verifier, draft.new_runner(runner.backend, draft.max_context, None))
            cost = draft_runner.step_size / runner.step_size
            drafters.append(ModelDrafter(draft_runner, cost, draft.max_context, vocab_size))
        return Speculator(drafters, cast(Verifier, runner)) if drafters else None


NO_SPECULATION = Speculation()


def check_request(speculate: str | None, draft: Any, *, on_webgpu: bool) -> None:
    """`auto` means none on a path that cannot verify drafts. What is asked for by name is refused."""
    if speculate is not None:
        _check.choice("speculate", speculate, MODES)
    if on_webgpu and (speculate in ("lookup", "mtp") or draft is not None):
        name = "draft" if draft is not None else f"speculate={speculate!r}"
        raise ValueError(f"load: {name} does not work on WebGPU, where speculate='auto' means none")


def check_vocabulary(checkpoint: Checkpoint, tokenizer: Any, draft: Checkpoint) -> None:
    """Models that share a tokenizer may pad their embeddings differently."""
    if tokenizer is not None and (theirs := draft.open_tokenizer()) is not None:
        if differing := theirs.get_vocab().items() ^ tokenizer.get_vocab().items():
            _check.fail(
                "draft",
                "have the model's vocabulary",
                f"one that differs at id {min(i for _, i in differing)}",
            )
    elif draft.spec.vocab_size != checkpoint.spec.vocab_size:
        expected = f"have the model's vocabulary of {checkpoint.spec.vocab_size:,} tokens"
        _check.fail("draft", expected, f"{draft.spec.vocab_size:,}")
