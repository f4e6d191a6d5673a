"""GGUF files for the tests, and what transformers makes of the same weights."""

import copy
import json
import os
import re
import shutil
import subprocess

import gguf
import pytest
import torch

from fusewright.bench import gguf_files
from fusewright.llm.models.dense import GGUF_NAMES, HF_NAMES
from fusewright.llm.models.family import translate


def vocabulary(tokenizer, pre):
    """The metadata that llama.cpp's converter writes for a byte-level tokenizer."""
    ids, added = tokenizer.get_vocab(), tokenizer.added_tokens_decoder
    merges = [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    own = {
        "model": "gpt2",
        "pre": pre,
        "tokens": sorted(ids, key=ids.get),
        "token_type": [(3 if added[i].special else 4) if i in added else 1 for i in range(len(ids))],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": len(tokenizer("")["input_ids"]) > 0,
        **({"merges": merges} if merges else {}),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()} | {
        "tokenizer.chat_template": tokenizer.chat_template
    }


def write(path, model, kind="F16", **more):
    gguf_files.write(path, model, kind if callable(kind) else lambda _: kind, more)
    return path


def llama_quantize(source, kind):
    """A file made by llama.cpp itself."""
    program = shutil.which("llama-quantize")
    if program is None and not os.environ.get("FUSEWRIGHT_REQUIRE_TOOLS"):
        pytest.skip("needs llama.cpp's llama-quantize")
    done = subprocess.run(
        [program, source, out := source.with_name(f"{kind}.gguf"), kind], capture_output=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return out


def with_weights_of(path, model):
    """A float32 copy of `model` with the weights that the gguf package reads, and their types."""
    model, kinds = copy.deepcopy(model).float(), set()
    for tensor in gguf.GGUFReader(path).tensors:
        values = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type).copy())
        if model.config.model_type == "llama" and re.search(r"attn_[qk]\.", tensor.name):
            pairs = values.unflatten(0, (-1, model.config.head_dim))
            values = torch.cat((pairs[:, 0::2], pairs[:, 1::2]), 1).flatten(0, 1)
        name = translate(tensor.name, GGUF_NAMES, HF_NAMES)
        model.get_parameter(name).data.copy_(values)
        kinds.add(tensor.tensor_type.name)
    return model, kinds
