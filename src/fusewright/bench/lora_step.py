"""The step that `bench lora` times, whoever has patched the model."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.bench.results import Mismatch
from fusewright.bench.training import measure_step

RANK, ALPHA = 16, 8
MAX_GRADIENT_ERROR = 0.7  # deep random models amplify rounding; an unrelated gradient's error is 1.4


class Measurement(NamedTuple):
    loss: float  # of the first step
    gradient: Tensor  # the first adapter's in that step, which has passed through every layer
    values: dict[str, float]  # by unit
    setting: str = ""

    def check(self, name: str, rival: "Measurement") -> None:
        """Any random weights give about the same loss, so it takes the gradient to tell them apart."""
        if not abs(self.loss - rival.loss) < 0.02 * self.loss:
            raise Mismatch(f"our first loss is {self.loss}, but {name} gives {rival.loss}")
        if not (error := (self.gradient - rival.gradient).norm() / self.gradient.norm()) < MAX_GRADIENT_ERROR:
            raise Mismatch(f"our first gradient differs from {name}'s by {error:.0%}")


def adapters(model: Any) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


class LoraStep:
    def __init__(self, model: Any, ids: Tensor, dtype: torch.dtype) -> None:
        self.model, self.ids, self.dtype = model, ids, dtype
        self.adapters = list(adapters(model).values())
        self.optimizer = torch.optim.AdamW(self.adapters, 1e-5, fused=True)

    def __call__(self, **options: Any) -> Tensor:
        loss = self.forward_and_backward(**options)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def forward_and_backward(self, **options: Any) -> Tensor:
        with torch.autocast(self.ids.device.type, self.dtype, enabled=self.dtype.itemsize == 2):
            loss = self.model(input_ids=self.ids, labels=self.ids, use_cache=False, **options).loss
        loss.backward()
        return loss.detach()

    def measure(self) -> Measurement:
        loss, gradient = self.forward_and_backward().item(), self.adapters[0].grad
        assert gradient is not None
        self.optimizer.zero_grad()
        self()  # beside `measure_step`'s own warm-up, because CUDA graphs are captured in the third step
        return Measurement(loss, gradient.cpu(), measure_step(self, self.ids.device))
