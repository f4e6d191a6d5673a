"""Tokens and logits of every family on every back end, to hold the generator to its released behaviour.

With the released commit's `src` and this folder on PYTHONPATH, and TRITON_INTERPRET=1 if there is no GPU,
`python tests/recordings.py` writes tests/data/generation.npz.
"""

import contextlib
from pathlib import Path

import numpy as np
import torch
from models import FAMILIES, token_ids
from support import DEVICE

import fusewright as fw
from fusewright.bench.shapes import random_model

FILE = Path(__file__).parent / "data" / "generation.npz"
BACKENDS = ("reference", "triton", "webgpu")
CASES = ("llama-biased", "llama-llama3", "mistral", "qwen2-windowed", "qwen3", "qwen3/int8", "llama/int4")
SAMPLING = {"temperature": 1.3, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 7}


def portable_model(family):
    """NumPy's legacy generator gives the same weights on every version and processor."""
    model, random = random_model(FAMILIES[family], torch.float32, "cpu"), np.random.RandomState(0)
    for name, parameter in sorted(model.named_parameters()):
        spread = parameter.shape[1] ** -0.5 if parameter.ndim == 2 else 0.2
        parameter.data.copy_(torch.tensor(random.normal(float("norm" in name), spread, parameter.shape)))
    return model


def run(case, backend):
    family, _, quantize = case.partition("/")
    device = {"reference": "cpu", "triton": DEVICE, "webgpu": "webgpu"}[backend]
    with contextlib.nullcontext() if backend == "webgpu" else fw.backend(backend):
        llm = fw.load(portable_model(family), device=device, quantize=quantize or None)
        assert llm.backend == backend
        prompt = token_ids(26)
        sampled = llm.generate_batch([prompt[:9], prompt[:2]], max_new_tokens=2, **SAMPLING)
        return {
            "logits": llm.logits(prompt, prefill=25)[-2:].numpy(),
            "greedy": np.array(llm.generate(prompt, max_new_tokens=3).token_ids),
            "sampled": np.array([completion.token_ids for completion in sampled]),
        }


if __name__ == "__main__":
    results = {(case, backend): run(case, backend) for case in CASES for backend in BACKENDS}
    arrays = {
        " ".join((*key, name)): array for key, found in results.items() for name, array in found.items()
    }
    np.savez_compressed(FILE, **arrays)
