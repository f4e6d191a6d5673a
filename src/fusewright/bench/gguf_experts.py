"""Random GGUF files of mixtures of experts, which llama.cpp runs too. They have no tokenizer.

Drawing 20 GB would take a minute. So matrices of one shape and type are windows onto one pool of random rows,
each starting a row after the last. That makes them unrelated maps, and each has its own bytes in the file.
"""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.bench import gguf_files
from fusewright.bench.shapes import spreading_embedding_std
from fusewright.llm.models.build import EXPERT_ROLES, Slot, weight_slots
from fusewright.llm.models.registry import family_of

_FLOAT_ROLES = ("router", "shared_router", "conv")


def write_random(path: Path, config: Any, mixture: str) -> None:
    """`mixture` is llama.cpp's Q4_K_M, or MXFP4 for the experts with Q8_0 for the other matrices."""
    family, generator = family_of(config.model_type), np.random.default_rng(0)
    slots = weight_slots(family.build_spec(config), family.gguf.names)

    @functools.cache
    def pool(ggml_type: str, rows: int, width: int, gain: float) -> np.ndarray:
        return _centred_blocks(ggml_type, rows + len(slots), width, int(generator.integers(2**32)), gain)

    def tensors() -> Iterator[tuple[str, str, np.ndarray]]:
        for index, (name, slot) in enumerate(slots.items()):
            if len(slot.shape) == 1 or slot.suffix != ".weight" or slot.role in _FLOAT_ROLES:
                yield name, "F32", _floats(slot, generator).astype("float32").squeeze().view("uint8")
                continue
            *axes, width = slot.shape
            if mixture == "MXFP4":
                ggml_type = "MXFP4" if slot.role in EXPERT_ROLES else "Q8_0"
            else:
                ggml_type = gguf_files.q4_k_m(name, config, width)
            gain = spreading_embedding_std(config) * width**0.5 if slot.role == "embedding" else 1.0
            rows = math.prod(axes)
            yield name, ggml_type, pool(ggml_type, rows, width, gain)[index : index + rows].reshape(*axes, -1)

    architecture = family.gguf.architecture
    more = gguf_files.no_tokenizer(architecture, config)
    gguf_files.save(path, architecture, _hparams(config), more, tensors())


def _centred_blocks(ggml_type: str, rows: int, width: int, seed: int, gain: float) -> np.ndarray:
    """Q4_K's minimums are made equal to its scales, so that each group has a mean of 0.

    Random ones put half of every matrix's variance into the same few directions, which then swamp the rest.
    """
    if ggml_type != "Q4_K":
        return gguf_files.random_blocks(ggml_type, rows, width, seed, gain)
    blocks = gguf_files.random_blocks(ggml_type, rows, width, seed, 1.5 * gain).reshape(
        rows, width // 256, -1
    )
    blocks[..., 8:12] = blocks[..., 4:8]
    blocks[..., 12:16] = (blocks[..., 12:16] & 0x0F) * 0x11
    return blocks.reshape(rows, -1)


def _floats(slot: Slot, generator: np.random.Generator) -> np.ndarray:
    noise = generator.standard_normal(slot.shape, np.float32)
    if slot.role == "a_log":  # the file has −exp of it
        return -np.exp(0.2 * noise)
    if slot.role in _FLOAT_ROLES and slot.suffix == ".weight":
        return noise * slot.shape[-1] ** -0.5
    return slot.role.endswith("norm") + 0.2 * noise


def _hparams(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    hparams = gguf_files.common_hparams(config) | {
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
    }
    if config.model_type == "gpt_oss":
        return hparams | {
            "expert_feed_forward_length": config.intermediate_size,
            "attention.sliding_window": config.sliding_window,
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": float(rope["factor"]),
            "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        }
    hparams["expert_feed_forward_length"] = config.moe_intermediate_size
    if config.model_type == "qwen3_moe":
        return hparams
    return hparams | {
        "expert_shared_feed_forward_length": config.shared_expert_intermediate_size,
        "full_attention_interval": config.layer_types.index("full_attention") + 1,
        "rope.dimension_count": int(config.head_dim * rope["partial_rotary_factor"]),
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.time_step_rank": config.linear_num_value_heads,
    }
