"""Loading a model for the CPU: its matrices are stacked, and quantised ones are unpacked once."""

import functools
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import is_dataclass, replace
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from fusewright.llm.backends.reference import cpu_gemm
from fusewright.llm.loader import memory
from fusewright.llm.loader.checkpoint import LazyQuantized, LazyStack, write_to
from fusewright.llm.loader.lora import LazyMerged
from fusewright.llm.loader.weights import HostWeights
from fusewright.llm.models.weights import MLP, ExpertLinear, Layer, Linear, Model, MoE, MTPHead, Weight
from fusewright.ops.quantized_linear import QuantizedWeight, reference
from fusewright.runtime import compat

CPU = torch.device("cpu")
MIN_FLOAT16_WEIGHTS = 2**23  # a smaller model is read from the processor's cache, and would gain nothing
ASSUMED_FREE_BYTES = 8 * 2**30  # where the system does not say
MAX_THREADS = 8  # each holds one matrix in float32

AnyLinear = TypeVar("AnyLinear", bound=Linear)


class Prepacker:
    """With `may_narrow`, 16-bit and quantised matrices are held in float16 beside float32 activations."""

    def __init__(self, weights: HostWeights, dtype: torch.dtype, *, may_narrow: bool) -> None:
        self._weights, self._dtype = weights, dtype
        self._is_quantized = any(isinstance(t, LazyQuantized) for t in weights.tensors.values())
        count = sum(math.prod(t.shape) for t in weights.tensors.values())
        self._narrows = (
            may_narrow
            and weights.stored_dtype.itemsize == 2
            and count >= MIN_FLOAT16_WEIGHTS
            and compat.has_float16_gemm()
        )
        if self._narrows and weights.spec.tie_word_embeddings:  # rows cannot be read from a packed LM head
            count += weights.spec.vocab_size * weights.spec.hidden_size
        self._nbytes = count * (2 if self._narrows else dtype.itemsize)

    def keeps_packed(self) -> bool:
        """Whether quantised weights should be dequantised in every step, to save memory."""
        if not self._is_quantized:
            return False
        if os.environ.get("FUSEWRIGHT_KEEP_PACKED", "0") not in ("", "0"):
            return True
        if is_tight := self._nbytes > (memory.limit(CPU) or ASSUMED_FREE_BYTES) // 2:
            logging.getLogger("fusewright").warning(
                "The weights stay packed, which is slow on a CPU: unpacked, they would take %.1f GiB,"
                " over half of the free memory.",
                self._nbytes / 2**30,
            )
        return is_tight

    def load(self, move: Callable[[Any], Any]) -> Model:
        """`move` loads a tensor that is not a matrix, and packs a quantised one."""
        memory.require(self._nbytes, CPU, "the weights", self._weights.smaller_sizes(self._dtype))
        model = self._weights.to_model(lambda t: t if _is_unquantised_matrix(t) else move(t))
        with ThreadPoolExecutor(min(torch.get_num_threads(), MAX_THREADS)) as pool:  # FBGEMM packs serially
            head, converted = pool.submit(self._linear, model.lm_head), pool.map(self._layer, model.layers)
            layers, lm_head = tuple(_with_progress(converted, len(model.layers))), head.result()
        is_tied = model.embedding is model.lm_head.weight and isinstance(lm_head.weight, Tensor)
        embedding = lm_head.weight if is_tied else self._table(model.embedding)
        if (extra := model.per_layer_embedding) is not None:
            extra = replace(extra, table=self._table(extra.table), projection=self._linear(extra.projection))
        model = replace(model, embedding=embedding, per_layer_embedding=extra, layers=layers, lm_head=lm_head)
        model = replace(model, mtp=model.mtp and self._mtp_head(model.mtp, model))
        if self._is_quantized:
            _warn_of_unpacking(_nbytes(model))
        return replace(model, nbytes=_nbytes(model))

    def _mtp_head(self, head: MTPHead, model: Model) -> MTPHead:
        fc, layers = self._linear(head.fc), tuple(map(self._layer, head.model.layers))
        own = replace(model, layers=layers, norm=head.model.norm, nbytes=_nbytes((fc, layers)), mtp=None)
        return replace(head, fc=fc, model=own)

    def _layer(self, layer: Layer) -> Layer:
        mixer, mlp, third = layer.mixer, layer.mlp, layer.per_layer
        return Layer(
            replace(mixer, inputs=self._stack(*mixer.inputs), out=self._linear(mixer.out)),
            self._moe(mlp) if isinstance(mlp, MoE) else self._mlp(mlp),
            third and replace(third, gate=self._linear(third.gate), down=self._linear(third.down)),
        )

    def _mlp(self, mlp: MLP) -> MLP:
        gate, up = self._stack(mlp.gate, mlp.up)
        return replace(mlp, gate=gate, up=up, down=self._linear(mlp.down))

    def _moe(self, moe: MoE) -> MoE:
        def each(*linears: ExpertLinear) -> list[Weight]:
            experts = ([linear.expert(e) for linear in linears] for e in range(moe.spec.num_experts))
            return [self._stack(*parts)[0].weight for parts in experts]

        gate_up = each(moe.gate, moe.up)
        return replace(
            moe,
            router=replace(moe.router, weight=self._concatenate([moe.router.weight])),
            gate=replace(moe.gate, weight=gate_up),
            up=replace(moe.up, weight=gate_up),
            down=replace(moe.down, weight=each(moe.down)),
            shared=moe.shared and self._mlp(moe.shared),
            shared_gate=moe.shared_gate and Linear(self._concatenate([moe.shared_gate.weight])),
        )

    def _linear(self, linear: AnyLinear) -> AnyLinear:
        if self._narrows:
            return self._stack(linear)[0]
        return replace(linear, weight=self._concatenate([linear.weight]))

    def _stack(self, *linears: AnyLinear) -> tuple[AnyLinear, ...]:
        weights = [linear.weight for linear in linears]
        narrows = self._narrows and all(
            isinstance(w, QuantizedWeight) or w.dtype.itemsize == 2 for w in weights
        )
        sizes = [weight.shape[0] for weight in weights]
        stacked = cpu_gemm.stack(self._concatenate(weights), sizes, as_float16=narrows)
        return tuple(replace(linear, weight=stacked) for linear in linears)

    def _concatenate(self, weights: list[Weight]) -> Tensor:
        sizes, in_features = [weight.shape[0] for weight in weights], weights[0].shape[1]
        joined = torch.empty(sum(sizes), in_features, dtype=self._dtype, device=CPU)
        for weight, out in zip(weights, joined.split(sizes), strict=True):
            if isinstance(weight, QuantizedWeight):
                for rows in reference.row_chunks(len(out), in_features, CPU):
                    out[rows] = reference.to_float32(weight.data[rows], in_features, weight.format)
            else:
                write_to(out, weight)
        return joined

    def _table(self, table: Weight) -> Weight:
        """A step reads only a few of its rows, so it keeps its smallest form."""
        if isinstance(table, QuantizedWeight):
            return table
        if isinstance(table, LazyMerged):
            return table.merge(CPU, self._dtype)
        return table.detach().to(CPU, table.dtype if self._narrows else self._dtype, copy=True)


@functools.cache  # so that `sync_weights` does not repeat it
def _warn_of_unpacking(nbytes: int) -> None:
    logging.getLogger("fusewright").warning(
        "On a CPU the quantised weights are unpacked, for speed, and take %.0f MiB."
        " FUSEWRIGHT_KEEP_PACKED=1 keeps them small.",
        nbytes / 2**20,
    )


def _is_unquantised_matrix(weight: Any) -> bool:
    return isinstance(weight, LazyStack | LazyMerged) or (isinstance(weight, Tensor) and weight.ndim == 2)


def _with_progress(layers: Iterable[Layer], total: int) -> Iterable[Layer]:
    console, label = Console(stderr=True), "Preparing weights for the CPU"
    return track(layers, label, total, console=console, transient=True, disable=not console.is_terminal)


def _nbytes(node: Any) -> int:
    return sum({id(weight): weight.nbytes for weight in _weights_in(node)}.values())


def _weights_in(node: Any) -> Iterator[Weight]:
    if isinstance(node, Tensor | QuantizedWeight | cpu_gemm.StackedMatrix):
        yield node
    elif isinstance(node, tuple | list) or is_dataclass(node):
        for child in node if isinstance(node, tuple | list) else vars(node).values():
            yield from _weights_in(child)
