"""The end of a decode step: the bias, penalties and masks, the draw, and the move to the next position."""

from collections.abc import Mapping, Sequence

import numpy as np

from fusewright.llm.engine.request import INVALID_TOKEN, Request, SamplingParams
from fusewright.llm.engine.runner import Masks
from fusewright.runtime.layout import cdiv
from fusewright.webgpu import ComputeEngine, Tensor
from fusewright.webgpu.ops.selection import CHUNK, chunk_max


class Adjustments:
    """One request's inputs to `shaders/adjust_logits.wgsl`, which it takes from batch to batch."""

    def __init__(self, engine: ComputeEngine, request: Request, position: int, vocab_size: int) -> None:
        params, earlier = request.params, request.tokens[:position]
        counts, bias = np.zeros((2, vocab_size), np.float32)
        counts[earlier[: request.prompt_length]] = 0.5
        np.add.at(counts, earlier[request.prompt_length :], 1)
        bias[list(params.logit_bias)] = list(params.logit_bias.values())
        self.counts, self.bias = engine.tensor(counts), engine.tensor(bias) if params.logit_bias else None
        self.scalars = {
            "prompt_length": request.prompt_length,
            "repetition_penalty": float(params.repetition_penalty),
            "presence_penalty": float(params.presence_penalty),
            "frequency_penalty": float(params.frequency_penalty),
        }


class GrammarMasks:
    """A bit for each token of each row of a batch, which is set if the token may be sampled."""

    def __init__(self, engine: ComputeEngine, rows: int, vocab_size: int) -> None:
        self.engine, self.tensor = engine, engine.empty((rows, cdiv(vocab_size, CHUNK)), "int32")

    def write(self, masks: Masks) -> None:
        words = np.full(self.tensor.shape, -1, np.int32)
        for row, mask in masks.items():
            words[row] = np.frombuffer(mask, "<i4", words.shape[1])
        self.engine.write(self.tensor, words)


class Sampler:
    """For one batch. It replaces each row's input token with the sampled one."""

    def __init__(
        self, engine: ComputeEngine, params: Sequence[SamplingParams], adjustments: Mapping[int, Adjustments]
    ) -> None:
        self.engine, self._adjustments = engine, adjustments  # by row
        self.tokens, self.positions = (engine.empty((len(params),), "int32") for _ in range(2))
        self._params = {
            "sampling_params": engine.tensor([[p.temperature, p.top_p, p.min_p] for p in params], "float32"),
            "seeds_top_k": engine.tensor([[p.seed % 2**28, p.seed >> 28, p.top_k] for p in params], "int32"),
        }

    def __call__(self, logits: Tensor, masks: Tensor | None = None) -> None:
        """Adjusts the logits in place."""
        rows, vocab_size = logits.shape
        if len(self._adjustments) < rows and masks is None:
            maxima = chunk_max(self.engine, logits)
        else:
            maxima = self.engine.empty((rows, cdiv(vocab_size, CHUNK)), "int32")
        state, aligned = {"tokens": self.tokens, "positions": self.positions}, vocab_size % 4 == 0
        for row, adjustments in self._adjustments.items():
            self.engine.run(
                "adjust_logits",
                cdiv(maxima.shape[1], 64),
                {**state, "bias": adjustments.bias},
                {"x": logits, "maxima": maxima, "counts": adjustments.counts},
                {"row": row, "width": vocab_size, **adjustments.scalars},
                THREADS=64,
                ALIGNED=aligned,
            )
        if masks is not None:
            maxima = chunk_max(self.engine, logits, masks)
        reads = {"x": logits, "maxima": maxima, **self._params}
        self.engine.run(
            "sample", rows, reads, state, {"width": vocab_size}, ALIGNED=aligned, INVALID_TOKEN=INVALID_TOKEN
        )
