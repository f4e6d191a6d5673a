"""Log-probabilities of given tokens and of the likeliest ones, from the model's own logits."""

from collections.abc import Callable, Sequence

from fusewright.llm.engine.request import Logprobs, SamplingParams
from fusewright.webgpu import ComputeEngine, Tensor
from fusewright.webgpu.core import strided_copy
from fusewright.webgpu.ops.rowwise import run_per_row


def logprobs(
    engine: ComputeEngine, logits: Tensor, tokens: Tensor, k: int = 0, token_rows: Tensor | None = None
) -> Tensor:
    """`[rows, 1 + 2k]`, as `shaders/logprobs.wgsl` describes it."""
    out = engine.empty((logits.shape[0], 1 + 2 * k))
    reads = {"tokens": tokens, "token_rows": token_rows, "top_ids": engine.top_k(logits, k)[1] if k else None}
    run_per_row(engine, "logprobs", logits, reads, {"out": out}, {"k": k})
    return out


class SampledLogprobs:
    """For the rows of a decode step that ask for them. There must be at least one."""

    def __init__(self, engine: ComputeEngine, params: Sequence[SamplingParams], vocab_size: int) -> None:
        self.engine = engine
        self._counts = {row: p.logprobs for row, p in enumerate(params) if p.logprobs is not None}
        self._k = min(max(self._counts.values()), vocab_size)
        self._rows = engine.tensor(list(self._counts), "int32")
        self._logits = engine.empty((len(self._counts), vocab_size))

    def save(self, logits: Tensor) -> None:
        """Copy those rows, before the sampler adjusts them."""
        width = logits.shape[1]
        for index, row in enumerate(self._counts):
            strided_copy(self.engine, logits, row * width, [(width, 1)], self._logits, index * width, width)

    def compute(self, tokens: Tensor) -> None:
        self._out = logprobs(self.engine, self._logits, tokens, self._k, self._rows)

    def read_later(self) -> Callable[[], dict[int, Logprobs]]:
        read, counts, k = self._out.numpy_later(), self._counts, self._k

        def unpack(count: int, sampled: float, *top: float) -> Logprobs:
            return Logprobs(sampled, {int(top[k + i]): top[i] for i in range(min(count, k))})

        return lambda: {
            row: unpack(count, *values)
            for (row, count), values in zip(counts.items(), read().tolist(), strict=True)
        }
