"""The end of a decode step: the repetition penalty, the draw, and each row's move to its next position."""

import numpy as np

from fusewright.llm.engine.runner import WorkItem
from fusewright.runtime.layout import cdiv
from fusewright.webgpu import ComputeEngine, Tensor
from fusewright.webgpu.ops.selection import CHUNK, chunk_max


class Sampler:
    def __init__(self, engine: ComputeEngine, rows: int, vocab_size: int) -> None:
        self.engine, self.rows = engine, rows
        self.tokens, self.positions = engine.zeros(rows, "int32"), engine.zeros(rows, "int32")
        self.params = engine.zeros((rows, 4))  # temperature, top_p, min_p, repetition penalty
        self.seeds_top_k = engine.zeros((rows, 4), "int32")  # the seed's two words, top_k
        self.seen = engine.zeros((rows, cdiv(vocab_size, CHUNK)), "int32")  # a bit per token

    def set_row(self, row: int, item: WorkItem) -> None:
        write, params, tokens = self.engine.write, item.request.params, item.request.tokens[: item.end]
        write(self.tokens, tokens[-1:], row)
        write(self.positions, [item.start], row)
        write(
            self.params, [params.temperature, params.top_p, params.min_p, params.repetition_penalty], 4 * row
        )
        write(self.seeds_top_k, [params.seed % 2**28, params.seed >> 28, params.top_k], 4 * row)
        if params.repetition_penalty != 1:
            seen = np.zeros(self.seen.shape[1] * CHUNK, bool)
            seen[tokens] = True
            write(self.seen, np.packbits(seen, bitorder="little").view("int32"), row * self.seen.shape[1])

    def __call__(self, logits: Tensor) -> None:
        vocab_size = logits.shape[1]
        maxima = chunk_max(self.engine, logits, {"seen": self.seen, "sampling_params": self.params})
        scalars = {"width": vocab_size, "total_chunks": maxima.size}
        reads = {
            "x": logits,
            "maxima": maxima,
            "sampling_params": self.params,
            "seeds_top_k": self.seeds_top_k,
        }
        writes = {"tokens": self.tokens, "positions": self.positions, "seen": self.seen}
        self.engine.run(
            "sample", self.rows, reads, writes, scalars, SAMPLING=True, ALIGNED=vocab_size % 4 == 0
        )
