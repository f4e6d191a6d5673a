"""The table of weight names, and the checked weights of a model."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusewright.llm.config import ModelConfig
from fusewright.ops.quantized_linear import QuantizedWeight
from fusewright.ops.quantized_linear.format import Format, Layout
from fusewright.runtime.checks import FLOAT_DTYPES

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"


@dataclass(frozen=True)
class Deferred:
    """A quantised matrix that is made only when it is placed, and on that device."""

    shape: tuple[int, ...]
    format: Format
    make: Callable[[torch.device], QuantizedWeight]

    @property
    def nbytes(self) -> int:
        return 4 * self.shape[0] * Layout.of(self.format, self.shape[1]).words


@dataclass(frozen=True)
class Linear:
    weight: Any  # a tensor, or a QuantizedWeight
    bias: Tensor | None = None


@dataclass(frozen=True)
class Layer:
    index: int
    attention_norm: Tensor
    q: Linear
    k: Linear
    v: Linear
    q_norm: Tensor | None
    k_norm: Tensor | None
    out: Linear
    mlp_norm: Tensor
    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Model:
    """The weights, and what else depends on the kind of tensor that they are."""

    config: ModelConfig
    embedding: Any
    layers: tuple[Layer, ...]
    norm: Tensor
    head: Any
    frequencies: Tensor  # float32, whatever the weights are

    prompt_chunk: ClassVar[int] = 2048  # tokens that take the prompt path at once, which bounds its memory

    @property
    def device(self) -> torch.device:
        return self.norm.device

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.dtype

    @property
    def context(self) -> int:
        return self.config.context

    @property
    def nbytes(self) -> int:
        parts = [part for layer in self.layers for part in vars(layer).values()]
        parts += [tensor for part in parts if isinstance(part, Linear) for tensor in (part.weight, part.bias)]
        unique = {id(part): part for part in (self.embedding, self.norm, self.head, *parts)}
        return sum(getattr(part, "nbytes", 0) for part in unique.values())

    def cache_layer(self, old: Any, capacity: int) -> Any:
        """`[2, kv_heads, capacity, head_dim]`: keys, then values. It begins with what `old` holds."""
        new = self.norm.new_empty(2, self.config.kv_heads, capacity, self.config.head_dim)
        if old is not None:
            new[:, :, : old.shape[2]] = old
        return new

    def rows_of(self, x: Any, first: int, count: int) -> Any:
        return x[first : first + count]

    def on_host(self, x: Any) -> Tensor:
        return x.cpu()


def _layer_parts(c: ModelConfig) -> dict[str, tuple[str, tuple[int, ...], bool]]:
    """For each field of `Layer`: its name in a checkpoint, its weight's shape, and if it has a bias."""
    q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
    parts = {
        "attention_norm": ("input_layernorm", (c.width,), False),
        "q": ("self_attn.q_proj", (q, c.width), c.qkv_bias),
        "k": ("self_attn.k_proj", (kv, c.width), c.qkv_bias),
        "v": ("self_attn.v_proj", (kv, c.width), c.qkv_bias),
        "out": ("self_attn.o_proj", (c.width, q), c.out_bias),
        "mlp_norm": ("post_attention_layernorm", (c.width,), False),
        "gate": ("mlp.gate_proj", (c.hidden, c.width), c.mlp_bias),
        "up": ("mlp.up_proj", (c.hidden, c.width), c.mlp_bias),
        "down": ("mlp.down_proj", (c.width, c.hidden), c.mlp_bias),
    }
    if c.qk_norm:
        parts |= {name: (f"self_attn.{name}", (c.head_dim,), False) for name in ("q_norm", "k_norm")}
    return parts


def expected_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    shapes = {EMBEDDING: (config.vocabulary, config.width), FINAL_NORM: (config.width,)}
    if not config.tied:
        shapes[HEAD] = shapes[EMBEDDING]
    for index in range(config.layers):
        for name, shape, has_bias in _layer_parts(config).values():
            shapes[f"model.layers.{index}.{name}.weight"] = shape
            if has_bias:
                shapes[f"model.layers.{index}.{name}.bias"] = shape[:1]
    return shapes


def select_weights(config: ModelConfig, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors that the config calls for, checked before any of them is moved."""
    tensors, shapes = dict(tensors), expected_shapes(config)
    if config.tied and HEAD in tensors:
        # Either name may hold a tied matrix. Like transformers, keep both if they differ.
        head, embedding = tensors[HEAD], tensors.setdefault(EMBEDDING, tensors[HEAD])
        if head.data_ptr() != embedding.data_ptr() and not torch.equal(head, embedding.to(head)):
            shapes[HEAD] = shapes[EMBEDDING]
    for name, shape in shapes.items():
        if name not in tensors:
            raise ValueError(f"the checkpoint is missing the weight {name}")
        if tensors[name].shape != shape:
            raise ValueError(f"weight {name} must have shape {list(shape)}, got {list(tensors[name].shape)}")
        if isinstance(tensors[name], Deferred):
            continue
        if tensors[name].dtype not in FLOAT_DTYPES:
            raise ValueError(
                f"weight {name} is {tensors[name].dtype}; of quantised checkpoints, only GGUF is supported"
            )
        if tensors[name].is_meta:
            raise ValueError(f"weight {name} has no values: it is offloaded or on the meta device")
    if unused := [
        name for name in tensors if name not in shapes and name != HEAD and "rotary_emb" not in name
    ]:
        warnings.warn(
            f"the config has no use for {len(unused)} of the weights, such as {unused[0]}", stacklevel=3
        )
    return {name: tensors[name] for name in shapes}


def assemble(config: ModelConfig, placed: Mapping[str, Any]) -> dict[str, Any]:
    """From weights by their names in a checkpoint to the fields of a `Model`."""

    def layer(index: int) -> Layer:
        fields: dict = {"q_norm": None, "k_norm": None}
        for field, (name, shape, _) in _layer_parts(config).items():
            weight, bias = (placed.get(f"model.layers.{index}.{name}.{kind}") for kind in ("weight", "bias"))
            assert weight is not None
            fields[field] = Linear(weight, bias) if len(shape) == 2 else weight
        return Layer(index, **fields)

    return {
        "config": config,
        "embedding": placed[EMBEDDING],
        "layers": tuple(layer(index) for index in range(config.layers)),
        "norm": placed[FINAL_NORM],
        "head": placed.get(HEAD, placed[EMBEDDING]),
    }
