"""The results that open the page, wins and losses alike. The README's chart has those of the generator."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from fusewright.bench.report.labels import Row
from fusewright.bench.report.verdict import verdict
from fusewright.bench.results import Result

_STEP, _LOSS = "step, qwen2.5-1.5b, 4×2048 tokens", "linear_cross_entropy: 8192×1536×151936, with backward"
_CAUSAL = "attention: causal, 4×4096 tokens, with backward, device * triton*"
_WINDOW = "attention: window, 1×16384 tokens, with backward, device * triton*"

# By topic, a title for each pattern of `name: case (unit) note`.
HEADLINES = {
    "Generation": {
        "batching: batch of 1 *": "Qwen2.5-1.5B, one request",
        "batching: batch of 64 *": "Qwen2.5-1.5B, batch of 64",
        "batching: 512 requests *": "Qwen2.5-1.5B, 512 requests of mixed lengths",
        "batching: first token, 4,096 cached *": "Qwen2.5-1.5B, first token after 4,096 cached",
        "models: qwen3.5-4b, batch of 1 *": "Qwen3.5-4B, one request",
        "models: qwen3.5-4b, batch of 64 *": "Qwen3.5-4B, batch of 64",
        "experts: qwen3-30b-a3b, unquantised, batch of 1 *": "Qwen3-30B-A3B, one request",
        "experts: qwen3-30b-a3b, Q4_K_M, batch of 1 *": "Qwen3-30B-A3B in Q4_K_M, one request",
        "quantized: llama-3.1-8b, Q4_K_M, greedy *": "Llama-3.1-8B in Q4_K_M, one request",
        "speculation: SmolLM2-1.7B-Instruct, code edits*": "SmolLM2-1.7B, code edits with speculation",
    },
    "Serving": {
        "serve: 64 clients *": "Qwen2.5-1.5B, 64 streaming clients",
        "serve: first token, short prompt *": "Qwen2.5-1.5B, first token over HTTP",
    },
    "Fine-tuning": {
        f"training: {_STEP} (ms)*": "Qwen2.5-1.5B, full step of 8,192 tokens",
        f"training: {_STEP} (MiB)*": "its peak memory",
        f"lora: {_STEP} (ms)*": "Qwen2.5-1.5B, LoRA step of 8,192 tokens",
        "lora: step, gemma-4-e2b, * (ms)*": "Gemma 4 E2B, LoRA step of 8,192 tokens",
        "lora: step, qwen2.5-1.5b, 2×512 tokens (ms)*": "Qwen2.5-1.5B, LoRA step of 1,024 tokens",
        "capture: LoRA step, qwen2.5-1.5b, 2×512 tokens *": "Qwen2.5-1.5B, captured LoRA, 1,024 tokens",
        f"{_LOSS}, device *": "linear_cross_entropy of 8,192 tokens",
        f"{_LOSS}, memory *": "its memory",
    },
    "Layers, with backward": {
        "ffn: 262144×128×512, with backward, device *": "FFN, hidden_size 128, 262,144 tokens",
        "hyper_connections: pre and post, 8192×4×4096, with backward, device *": "mHC, 4 streams of 4,096",
        "pinn: 65536 points, loss and gradients, device *": "Physics-informed loss, 65,536 points",
        _WINDOW: "Sliding-window attention, 16,384 tokens",
        _CAUSAL: "Causal attention in our kernel, 4,096 tokens",
    },
}


def headlines(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """By topic. Where several results fit a pattern, it takes the least flattering.

    They are one case, timed beside several settings of a rival, so each adds its rivals to the field.
    """
    on_cuda = [row for row in rows if row.run.machine["device"].startswith("cuda")]
    keyed = [
        (f"{row.result.name}: {row.result.case} ({row.result.unit}) {row.result.note}", row)
        for row in on_cuda
    ]
    found: dict[str, list[Row]] = {}
    for topic, titles in HEADLINES.items():
        for pattern, title in titles.items():
            if fitting := [row for key, row in keyed if fnmatchcase(key, pattern)]:
                worst = min(fitting, key=lambda row: _margin(row.result))
                field = {name: value for row in fitting for name, value in row.result.rivals.items()}
                result = replace(worst.result, rivals=field | worst.result.rivals)
                found.setdefault(topic, []).append(Row(worst.run, result, title))
    return found


def _margin(result: Result) -> float:
    return result.speedup_over(rival) if (rival := verdict(result).rival) else math.inf


def beside_engines(rows: Sequence[Row]) -> list[Row]:
    """The generator's headlines that vLLM or llama.cpp ran too."""
    found = headlines(rows)
    generation = (*found.get("Generation", ()), *found.get("Serving", ()))
    return [row for row in generation if verdict(row.result).speedup is not None]
