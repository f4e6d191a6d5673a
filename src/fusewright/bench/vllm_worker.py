"""Runs vLLM: `python vllm_worker.py`. Its interpreter needs no Fusewright.

job.json, in the working directory, has either the flags of its server, or the offline engine's arguments,
each case's calls, and perhaps a recipe for the weights. Each call's seconds and tokens go to result.json.
"""

import importlib.util
import json
import os
import runpy
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

JOB_FILE, RESULT_FILE = "job.json", "result.json"

# By default vLLM reports usage, finds its own address by a route to a public host, and listens everywhere.
STAY_LOCAL = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}

Recipe = dict[str, tuple[list[int], float, float]]  # each weight's shape, mean and standard deviation


def draw_weights(recipe: Recipe, dtype: Any, device: Any) -> Iterator[tuple[str, Any]]:
    """The same in each process that draws them on the same GPU, so no file has to carry them across."""
    import torch

    generator = torch.Generator(device).manual_seed(0)
    for name, (shape, mean, std) in recipe.items():
        yield name, torch.empty(shape, dtype=dtype, device=device).normal_(mean, std, generator=generator)


def _replace_dummy_weights(recipe: Recipe) -> None:
    """vLLM's own are all within ±0.001, and are the same in every layer."""
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    def load_weights(_: Any, model: Any, config: Any) -> None:
        model.load_weights(draw_weights(recipe, config.dtype, next(model.parameters()).device))

    DummyModelLoader.load_weights = load_weights


def _rendezvous_through_a_file(folder: Path) -> None:
    from vllm.v1.executor import uniproc_executor

    uniproc_executor.get_open_port = lambda: 0
    uniproc_executor.get_distributed_init_method = lambda *_: (folder / "rendezvous").as_uri()


def serve(flags: list[str]) -> None:
    """What `vllm serve` runs. This file stays the main module, so the engine's process imports it too."""
    sys.argv[1:] = flags
    runpy.run_module("vllm.entrypoints.openai.api_server", run_name="__main__")


def time_calls(folder: Path, job: dict[str, Any]) -> None:
    import vllm

    llm = vllm.LLM(skip_tokenizer_init=True, **job["engine"])

    def time_call(call: dict[str, Any]) -> tuple[float, list[list[int]]]:
        prompts = [{"prompt_token_ids": prompt} for prompt in call["prompts"]]
        common = {"temperature": 0, "ignore_eos": True, "detokenize": False, "logprobs": call["logprobs"]}
        common["stop_token_ids"] = call["end_tokens"]
        params = [vllm.SamplingParams(max_tokens=count, **common) for count in call["new_tokens"]]
        start = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False)
        elapsed = time.perf_counter() - start
        answers = [list(output.outputs[0].token_ids) for output in outputs]
        if list(map(len, answers)) != call["new_tokens"] and not call["end_tokens"]:
            raise RuntimeError("vLLM generated another number of tokens")
        return elapsed, answers

    timed = {label: list(map(time_call, calls)) for label, calls in job["cases"].items()}
    (folder / RESULT_FILE).write_text(json.dumps({"version": vllm.__version__, "cases": timed}))
    llm.llm_engine.engine_core.shutdown()


if __name__ in ("__main__", "__mp_main__"):  # the second is the engine's own process
    os.environ.update(STAY_LOCAL, VLLM_WORKER_MULTIPROC_METHOD="spawn")
    if importlib.util.find_spec("flashinfer") is None:  # vLLM would import it, even to decode greedily
        os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    _rendezvous_through_a_file(Path.cwd())
    job = json.loads(Path(JOB_FILE).read_bytes())
    if job.get("weights"):
        _replace_dummy_weights(job["weights"])
if __name__ == "__main__":
    if "server" in job:
        serve(job["server"])
    else:
        time_calls(Path.cwd(), job)
