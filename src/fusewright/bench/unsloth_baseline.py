"""Unsloth as a baseline, if installed. It patches transformers on import, so it gets its own process."""

import importlib.util
import sys
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import torch
import transformers
from torch import Tensor

from fusewright.bench import processes
from fusewright.bench.lora_step import Measurement, adapters

OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "UNSLOTH_OFFLINE": "1",
    "UNSLOTH_DISABLE_STATISTICS": "1",
    "UNSLOTH_AUTO_INSTALL": "0",
}


class Setting(NamedTuple):
    checkpointing: bool | str  # "unsloth" also offloads each layer's input to the host
    cuda_graphs: bool = False

    @property
    def label(self) -> str:
        return "CUDA graphs" if self.cuda_graphs else "no offloading" if self.checkpointing is True else ""

    @property
    def environment(self) -> dict[str, str]:
        return OFFLINE | {"UNSLOTH_BLOCK_CUDAGRAPHS": str(int(self.cuda_graphs))}


def is_installed(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("unsloth") is not None


def settings(checkpointing: bool) -> dict[str, Setting]:
    """Its defaults, and the option that may be faster in this case."""
    if checkpointing:
        return {"unsloth": Setting("unsloth"), "unsloth tuned": Setting(True)}
    return {"unsloth": Setting(False), "unsloth tuned": Setting(False, cuda_graphs=True)}


def save(folder: Path, model: Any, ids: Tensor) -> None:
    """A PEFT model, which loses its adapters, and the batch. Unsloth loads no model without a tokenizer."""
    torch.save({"adapters": adapters(model), "ids": ids, "dtype": model.dtype}, folder / "step.pt")
    model.unload().save_pretrained(folder)
    words = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>", "unk_token": "<unk>"}
    core = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(words.values())}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **words).save_pretrained(folder)


def measure(folder: Path, setting: Setting) -> Measurement:
    """On what `save` wrote."""
    worker, result = Path(__file__).with_name("unsloth_worker.py"), folder / "measurement.pt"
    command: list[str | Path] = [sys.executable, "-P", worker, folder, repr(setting.checkpointing), result]
    cache = {"UNSLOTH_COMPILE_LOCATION": str(folder / "compiled")}
    processes.run("Unsloth", command, setting.environment | cache)
    return read(result, setting)


def read(result: Path, setting: Setting) -> Measurement:
    loss, gradient, values = torch.load(result)
    if setting.cuda_graphs:
        del values["MiB"]  # the allocator's peak leaves out what a graph replays into
    return Measurement(loss, gradient, values, setting.label)
