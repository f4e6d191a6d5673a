"""GGUF files for the tests, and what transformers makes of the same weights."""

import copy
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from gguf import TokenType
from tokenizers import pre_tokenizers

from fusewright.bench import gguf_files
from fusewright.bench.shapes import random_model, shape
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


def byte_level(merges=(("o", "k"),), extra=None, **fields):
    """A byte-level vocabulary's metadata. `extra` maps further tokens to their types."""
    ordinary = sorted(pre_tokenizers.ByteLevel.alphabet()) + [left + right for left, right in merges]
    types = dict.fromkeys(ordinary, TokenType.NORMAL) | dict.fromkeys(("<s>", "</s>"), TokenType.CONTROL)
    own = {"model": "gpt2", "pre": "qwen2", "merges": [" ".join(pair) for pair in merges]}
    own |= {"bos_token_id": len(types) - 2, "eos_token_id": len(types) - 1}
    return _metadata(types | (extra or {}), own | fields)


def sentence_piece(scores=None, extra=None, **fields):
    """One laid out like Llama 2's. `scores` maps its pieces to their scores."""
    scores = scores or {piece: -float(i) for i, piece in enumerate(["▁a", "bc", "ab", "▁ab", *"▁abc"])}
    types = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    types |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    types |= dict.fromkeys(scores, TokenType.NORMAL) | (extra or {})
    return _metadata(types, {"model": "llama", "scores": [scores.get(t, 0.0) for t in types]} | fields)


def _metadata(types, fields):
    fields = {"tokens": list(types), "token_type": list(map(int, types.values())), **fields}
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items() if value is not None}


def write_tiny(path, metadata, family="llama"):
    """A file of one random layer, as large as the vocabulary in `metadata`."""
    size = len(metadata["tokenizer.ggml.tokens"])
    settings = shape(family, 64, 32, 1, 2, 1, size, max_position_embeddings=512, tie_word_embeddings=False)
    return write(path, random_model(settings, torch.float32, "cpu"), "F32", **metadata)


def write(path, model, kind="F16", **more):
    gguf_files.write(path, model, kind if callable(kind) else lambda _: kind, more)
    return path


def find_tool(name):
    if (program := shutil.which(name)) is None:
        (pytest.fail if os.environ.get("FUSEWRIGHT_REQUIRE_TOOLS") else pytest.skip)(f"needs {name}")
    return Path(program).resolve()


def run(*command, stdin=b""):
    done = subprocess.run(command, input=stdin, capture_output=True)
    assert done.returncode == 0, done.stderr[-2000:].decode(errors="replace")
    return done


def llama_cpp(name, *arguments, stdin=b""):
    """Run one of llama.cpp's programs."""
    return run(find_tool(name), *arguments, stdin=stdin)


def llama_ids(file, text):
    arguments = ("-m", file, "--stdin", "--ids", "--no-escape", "--log-disable")
    return json.loads(llama_cpp("llama-tokenize", *arguments, stdin=text.encode()).stdout)


def llama_logits(file, prompt):
    """After the last token, with a float32 KV cache."""
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "--tensor-filter", "none")
    saved = ("--save-logits", "--logits-output-dir", file.parent)
    llama_cpp("llama-debug", "-m", file, "-p", prompt, *exact, *saved)
    return torch.from_numpy(np.fromfile(file.with_name(f"llamacpp-{file.stem}.bin"), np.float32))


def llama_quantize(source, kind, *options):
    """A file made by llama.cpp itself."""
    out = source.with_name(f"{kind}.gguf")
    llama_cpp("llama-quantize", "--allow-requantize", *options, source, out, kind)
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
