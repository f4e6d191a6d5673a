"""`LLM.sync_weights`."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch

from fusewright.llm.api.frontend import Frontend
from fusewright.llm.backends.device import Placer
from fusewright.llm.engine.core import Engine
from fusewright.llm.loader import hf
from fusewright.llm.loader.adapter.in_memory import unwrap
from fusewright.llm.loader.checkpoint import Checkpoint
from fusewright.llm.loader.sources import is_model
from fusewright.llm.loader.weights import HostWeights
from fusewright.runtime.checks import Checks

_MAY_DIFFER = ("tie_word_embeddings", "has_mtp")  # fields of the spec
_check = Checks("sync_weights")


class WeightSync:
    """Repeats what `load` did to the weights.

    They are overwritten in place, which keeps CUDA graphs valid. Where they cannot be, a new model replaces
    the old one once it is complete. It keeps neither the source nor its tensors alive.
    """

    def __init__(
        self, frontend: Frontend, place: Placer, checkpoint: Checkpoint, weights: HostWeights,
        quantize: str | None,
    ) -> None:  # fmt: skip
        self._frontend, self._place, self._quantize = frontend, place, quantize
        self._architecture = asdict(weights.spec)  # a spec compares its RoPE by identity
        self._is_stored_quantized = weights.is_stored_quantized
        self._has_draft_lm_head = weights.has_draft_lm_head
        # transformers drops an MTP head, so the one in the files goes on drafting.
        has_stored_mtp = weights.spec.has_mtp and not checkpoint.in_memory
        self._open_stored_mtp = functools.cache(checkpoint.open_mtp) if has_stored_mtp else dict
        self._source: weakref.ref[torch.nn.Module] | None = None
        self._lock = threading.Lock()

    def remember(self, model: Any) -> None:
        self._source = weakref.ref(unwrap(model))

    def run(self, model: Any) -> None:
        with self._lock:
            model = self._remembered() if model is None else model
            if not is_model(model):
                _check.fail("model", "be a transformers or PEFT model", type(model).__name__, TypeError)
            checkpoint, old = hf.from_model(model), self._frontend.model
            weights = self._prepare(checkpoint)
            if (update := old.plan_update(weights)) is not None:
                with self._frontend.all_engines() as engines:
                    for engine in engines:
                        engine.execute(engine.loop.runner.begin_call())
                    self._between_steps(engines, update)
            else:
                new = self._place(weights, share=old.is_shared and checkpoint.may_be_shared)
                self._wait_for_stream()
                self._frontend.replace_model(new)
            self.remember(model)

    def _remembered(self) -> torch.nn.Module:
        if self._source is None:
            raise ValueError("sync_weights: give a model, since the weights came from files")
        if (model := self._source()) is None:
            raise ValueError("sync_weights: give a model, since the one that was loaded has been freed")
        return model

    def _prepare(self, checkpoint: Checkpoint) -> HostWeights:
        if self._is_stored_quantized:
            raise ValueError(
                "sync_weights: the weights came from a quantised checkpoint, whose formats cannot be made"
                " here; load the model itself with quantize="
            )
        for name, theirs in asdict(checkpoint.spec).items():
            if (ours := self._architecture[name]) != theirs and name not in _MAY_DIFFER:
                got = f"{name} {theirs}, not {ours}" if isinstance(ours, int | float) else f"other {name}"
                _check.fail("model", "have the architecture of the loaded one", got)
        weights = HostWeights(checkpoint.spec, checkpoint.family, checkpoint.open_tensors())
        if self._architecture["has_mtp"] and (head := checkpoint.open_mtp() or self._open_stored_mtp()):
            weights.add_mtp_head(head)
        if self._quantize is not None:
            weights.quantize(self._quantize)
        if self._has_draft_lm_head:
            weights.add_draft_lm_head()
        return weights

    def _between_steps(self, engines: Sequence[Engine], update: Callable[[], None]) -> None:
        """Each engine's thread finishes its queued steps and waits for the next, and the last one writes."""

        def command() -> None:
            self._wait_for_stream()
            if len(engines) > 1:
                self._between_steps(engines[1:], update)
            else:
                update()
                self._wait_for_stream()  # the caller may train on as soon as it returns
            if (cache := engines[0].loop.prefix_cache) is not None:
                cache.clear()

        engines[0].execute(command)

    def _wait_for_stream(self) -> None:
        """The calling thread's. Waiting for the whole device would break another thread's graph capture."""
        if isinstance(device := self._frontend.model.device, torch.device) and device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
