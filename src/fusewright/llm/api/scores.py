"""A prompt's log-probabilities, with the likeliest tokens at each position."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.llm.engine.request import non_finite_logits


class Scores(NamedTuple):
    """One entry for each token after the first."""

    logprobs: list[float]
    top_logprobs: list[dict[int, float]]


class ScoreRecorder:
    """Stands in for a probe's tensor of logits, and reduces each chunk on the device that computed it."""

    def __init__(self, targets: list[int], k: int) -> None:
        self._targets = torch.tensor(targets, dtype=torch.int64, device="cpu")
        self._logprobs = torch.empty(len(targets), dtype=torch.float64, device="cpu")
        self._top_logprobs = self._logprobs.new_empty(len(targets), k)
        self._top_ids = self._targets.new_empty(len(targets), k)

    def __len__(self) -> int:
        return len(self._targets)

    def __setitem__(self, rows: slice, logits: Tensor) -> None:
        logprobs = logits.log_softmax(1, torch.promote_types(logits.dtype, torch.float32))
        self._logprobs[rows] = logprobs.gather(1, self._targets[rows, None].to(logits.device))[:, 0]
        self._top_logprobs[rows], self._top_ids[rows] = logprobs.topk(self._top_ids.shape[1])

    def scores(self) -> Scores:
        if self._logprobs.isnan().any():
            raise non_finite_logits(int(self._logprobs.isnan().nonzero()[0]))
        rows = zip(self._top_ids.tolist(), self._top_logprobs.tolist(), strict=True)
        return Scores(self._logprobs.tolist(), [dict(zip(*row, strict=True)) for row in rows])
