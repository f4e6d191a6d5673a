"""A GGUF file's hyperparameters, and the transformers config that they amount to."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import transformers
from torch import Tensor

from fusewright.llm.models.spec import MAX_LAYERS
from fusewright.runtime.checks import Checks

# From transformers' names to the file's keys.
SIZE_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}


class HParams:
    """The keys under the architecture's name. It notes which have been read, so that none is lost."""

    def __init__(
        self, name: str, model_type: str, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]
    ) -> None:
        """A quantised matrix in `tensors` has a row of bytes for each of its rows."""
        self._name, self._model_type, self._check = name, model_type, Checks(name)
        self.prefix, self.tensors = f"{metadata['general.architecture']}.", dict(tensors)
        self._values = {
            key.removeprefix(self.prefix): v for key, v in metadata.items() if key.startswith(self.prefix)
        }
        self.unread = dict(self._values)
        self.num_layers = self.integer("block_count", high=MAX_LAYERS)
        self.vocab_size = len(self._tensor("token_embd.weight"))

    def take(self, name: str) -> Tensor:
        """A tensor that is no weight, but part of the spec."""
        tensor = self._tensor(name)
        del self.tensors[name]
        return tensor.float()

    def _tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise ValueError(f"{self._name} is missing the tensor {name}")
        return self.tensors[name]

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.pop(key, None)
        return self._values.get(key, default)

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self.get(key)

    def fail(self, key: str, expected: str) -> None:
        self._check.fail(self.prefix + key, expected, self.get(key))

    def integer(self, key: str, default: int | None = None, *, low: int = 1, high: int = 2**31) -> int:
        value = self.get(key, default)
        if isinstance(value, list) and len(set(value)) == 1:  # given per layer, and the same in all
            value = value[0]
        self._check.integer(self.prefix + key, value, low, high)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        self._check.number(self.prefix + key, value := self.get(key, default), 0)
        return float(value)

    def choice(self, key: str, default: str, choices: tuple[str, ...]) -> str:
        self._check.choice(self.prefix + key, value := self.get(key, default), choices)
        return value

    def require(self, key: str, expected: Any, meaning: str) -> None:
        if self.get(key, expected) != expected:
            self.fail(key, f"be {meaning}")

    def per_layer(self, key: str) -> list[int]:
        """A key that holds one integer or flag for all layers, or one for each."""
        value = self.get(key)
        values = value if isinstance(value, list) else [value] * self.num_layers
        if len(values) != self.num_layers or not all(isinstance(entry, int) for entry in values):
            self.fail(key, f"have an entry for each of {self.num_layers} layers")
        return values

    def shared_by(self, key: str, layers: Iterable[int]) -> int:
        values = self.per_layer(key)
        if len(distinct := {values[i] for i in layers}) != 1:
            self.fail(key, "be the same in all layers of a kind")
        return distinct.pop()

    def size(self, field: str) -> int:
        return self.integer(SIZE_KEYS[field])

    @property
    def head_dim(self) -> int:
        default = self.size("hidden_size") // self.size("num_attention_heads")
        return self.integer("attention.key_length", 0, low=0) or default

    @property
    def original_context(self) -> int:
        return self.integer("rope.scaling.original_context_length", 0, low=0) or self.integer(
            "context_length"
        )

    @property
    def norm_eps(self) -> float:
        return self.number("attention.layer_norm_rms_epsilon", 1e-5)

    def rope_parameters(self, *, partial: bool = False) -> dict[str, Any]:
        """A factor with no type is linear, and a factor of 0 is 1. Its older name is `scale_linear`."""
        parameters = {"rope_type": "default", "rope_theta": self.number("rope.freq_base", 10_000.0)}
        if partial:
            rotary_dim = self.integer("rope.dimension_count", self.head_dim, high=self.head_dim)
            # The count is recovered by rounding down, which must not lose a channel.
            parameters["partial_rotary_factor"] = min((rotary_dim + 0.5) / self.head_dim, 1.0)
        else:
            self.require("rope.dimension_count", self.head_dim, f"the head size, {self.head_dim}")
        rope_type = self.choice("rope.scaling.type", "linear", ("none", "linear", "yarn"))
        factor = self.number("rope.scaling.factor", self.number("rope.scale_linear", 1.0)) or 1.0
        original = self.original_context
        if rope_type == "none" or factor == 1:
            return parameters
        yarn = {"original_max_position_embeddings": original} if rope_type == "yarn" else {}
        return parameters | {"rope_type": rope_type, "factor": factor, **yarn}

    def config(self, **given: Any) -> Any:
        """The family's transformers config. What is not `given` is read as from a Llama file."""
        self.require("attention.value_length", self.head_dim, f"the head size, {self.head_dim}")
        self.require("attention.causal", True, "true")
        heads = self.size("num_attention_heads")
        readers: dict[str, Callable[[], Any]] = {
            "intermediate_size": lambda: self.size("intermediate_size"),
            "num_key_value_heads": lambda: self.integer("attention.head_count_kv", heads),
            "rope_parameters": self.rope_parameters,
        }
        settings = {field: read() for field, read in readers.items() if field not in given} | {
            "vocab_size": self.vocab_size,
            "hidden_size": self.size("hidden_size"),
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": heads,
            "head_dim": self.head_dim,
            "max_position_embeddings": self.size("max_position_embeddings"),
            "rms_norm_eps": self.norm_eps,
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "attention_bias": any(name.endswith((".attn_q.bias", ".attn_qkv.bias")) for name in self.tensors),
            "mlp_bias": "blk.0.ffn_up.bias" in self.tensors,
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        }
        try:
            return transformers.CONFIG_MAPPING[self._model_type].from_dict(settings | given)
        except Exception as error:  # its validators raise types of their own
            raise ValueError(f"{self._name} does not describe a valid model: {error}") from error
