"""Checking a checkpoint's tensors against the spec, and marking them for quantisation."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from fusewright.llm.loader import act_order, mapped
from fusewright.llm.loader.checkpoint import LazyQuantized, LazyStack, StateDict
from fusewright.llm.loader.checks import checked
from fusewright.llm.loader.experts import stack_experts
from fusewright.llm.loader.lora import LazyMerged
from fusewright.llm.models.build import (
    EXPERT_ROLES,
    Orders,
    Slot,
    build_model,
    weight_slots,
    with_draft_lm_head,
)
from fusewright.llm.models.family import Family
from fusewright.llm.models.spec import ModelSpec
from fusewright.llm.models.weights import Model
from fusewright.ops.quantized_linear import QuantizedWeight
from fusewright.ops.quantized_linear.format import BLOCK_SIZE
from fusewright.ops.quantized_linear.reference import row_chunks
from fusewright.ops.quantized_linear.weight import format_of, quantize_onto
from fusewright.runtime.checks import Checks
from fusewright.runtime.layout import cdiv

GROUP_SIZE = 64
# Four bits cost the most in these. The gates of a gated delta layer are tiny, and their errors compound.
_INT8_ROLES = ("embedding", "lm_head", "per_layer_embedding", "delta_a", "delta_b")
# Never quantised: they are tiny, and an error changes the experts.
_ROUTER_ROLES = ("router", "shared_router")
_DRAFT_LM_HEAD = "mtp.lm_head.weight"
_UNEQUAL_ORDERS = "they are experts, or share a launch with a matrix of another order"


class HostWeights:
    """The tensors that a spec calls for, checked before any of them is moved to a device."""

    def __init__(
        self, spec: ModelSpec, family: Family, tensors: StateDict, *, can_gather: bool = True
    ) -> None:
        """Without `can_gather`, for WebGPU, act-order matrices are widened."""
        self._family, names = family, family.names
        self._embedding, self._lm_head = (f"{names[role]}.weight" for role in ("embedding", "lm_head"))
        tensors = dict(tensors)
        if spec.tie_word_embeddings and self._lm_head in tensors:
            # Either name may hold a tied matrix. Like transformers, keep both if they differ.
            head = tensors[self._lm_head]
            embedding = tensors.setdefault(self._embedding, head)
            if not _is_same(head, embedding):
                spec = replace(spec, tie_word_embeddings=False)
        self.spec, self._slots = spec, weight_slots(spec, names)
        shapes = {name: slot.shape for name, slot in self._slots.items()}
        for index in range(len(spec.layers)):
            for module, roles in family.fused.items():
                parts = [f"{names[role].format(index)}.weight" for role in roles]
                if parts[0] not in tensors:
                    _split(tensors, f"{module.format(index)}.weight", {name: shapes[name] for name in parts})
        self._has_widened = not can_gather and act_order.widen_rest(tensors, "webgpu cannot reorder inputs")
        self.tensors, self._orders = self._collect(tensors, self._slots)
        known = {*shapes, self._lm_head}
        if unused := [name for name in tensors if name not in known and "rotary_emb" not in name]:
            message = f"the config has no use for {len(unused)} of the weights, such as {unused[0]}"
            warnings.warn(message, stacklevel=3)
        packed = [tensor for tensor in self.tensors.values() if isinstance(tensor, LazyQuantized)]
        self.is_stored_quantized = bool(packed)
        self._before_quantizing: dict[str, Any] = {}  # so that another format can still be suggested
        self._may_quantize = self._has_widened or all(tensor.format.values == "e4m3" for tensor in packed)
        if packed:
            norm = self.tensors[f"{names['final_norm']}.weight"]  # in a GGUF file it is always float32
            self.stored_dtype = torch.float16 if norm.dtype == torch.float16 else torch.bfloat16
        else:
            self.stored_dtype = self.tensors[self._embedding].dtype

    def _collect(self, tensors: dict[str, Any], slots: dict[str, Slot]) -> tuple[dict[str, Any], Orders]:
        """Each slot's checked tensor, and the order in which each act-order matrix takes its input."""
        orders = act_order.keep_packed(tensors, slots)
        self._has_widened |= act_order.widen_rest(tensors, _UNEQUAL_ORDERS)
        stack_experts(tensors, slots, interleaved=self._family.interleaves_experts)
        found = {name: checked(tensors, name, slot.shape) for name, slot in slots.items()}
        for name, slot in slots.items():
            if slot.role in _ROUTER_ROLES and isinstance(found[name], LazyQuantized):
                found[name] = found[name].widen(torch.device("cpu"), torch.float32)
            elif slot.role in EXPERT_ROLES and slot.suffix == ".bias":
                found[name] = found[name].flatten()
        self._has_widened |= any(isinstance(t, LazyStack) and t.is_mixed for t in found.values())
        return found, orders

    @property
    def has_draft_lm_head(self) -> bool:
        return _DRAFT_LM_HEAD in self.tensors

    def needs_float32(self) -> list[Any]:
        """The tensors that 16 bits would spoil."""
        return [self.tensors[name] for name, slot in self._slots.items() if slot.role == "selection_bias"]

    def add_mtp_head(self, tensors: StateDict) -> None:
        """Nothing changes if they do not fit the spec."""
        spec = replace(self.spec, has_mtp=True)
        slots = weight_slots(spec, self._family.names)
        own = {name: slot for name, slot in slots.items() if name not in self._slots}
        found, orders = self._collect(dict(tensors), own)
        self.tensors |= found
        self.spec, self._slots, self._orders = spec, slots, {**self._orders, **orders}

    def add_draft_lm_head(self) -> None:
        """An int8 copy for any MTP head. It is most of what a draft reads, and drafts need not be exact."""
        name = self._embedding if self.spec.tie_word_embeddings else self._lm_head
        if self.spec.has_mtp and not isinstance(self.tensors[name], LazyQuantized):
            self.tensors[_DRAFT_LM_HEAD] = _quantized(name, self.tensors[name], "int8")

    def quantize(self, format: str) -> None:
        """Every matrix, some of them to int8 regardless. Of quantised ones, only FP8 is quantised again."""
        if not self._may_quantize:
            Checks("load").fail("quantize", "be None for a file that is already quantised", repr(format))
        self._before_quantizing = dict(self.tensors)
        self.tensors |= self._quantized_matrices(format)

    def smaller_sizes(self, dtype: torch.dtype) -> dict[str, int]:
        """The bytes that the weights would take with each further argument to `load`, the largest first."""
        choices = {"dtype='bfloat16'": (self.tensors, torch.bfloat16)} if dtype.itemsize > 2 else {}
        for format in ("int8", "int4") if self._may_quantize else ():
            choices[f"quantize={format!r}"] = self.tensors | self._quantized_matrices(format), dtype
        return {
            argument: sum(loaded_bytes(t, dtype) for t in tensors.values())
            for argument, (tensors, dtype) in choices.items()
        }

    def _quantized_matrices(self, format: str) -> dict[str, LazyQuantized]:
        matrices = {}
        for name, (role, *_) in self._slots.items():
            weight = self._before_quantizing.get(name, self.tensors[name])
            chosen = "int8" if role in _INT8_ROLES else format
            is_matrix = len(weight.shape) > 1 and role not in ("conv", *_ROUTER_ROLES)
            stays = isinstance(weight, LazyQuantized) and (chosen == "fp8" or weight.format.values != "e4m3")
            if is_matrix and not stays:
                matrices[name] = _quantized(name, weight, chosen)
        return matrices

    def to_model(self, move: Callable[[Any], Any], placed: dict[str, Any] | None = None) -> Model:
        """`move` puts one tensor on the device, and `placed` gains its result by name.

        It shows a progress bar, if there is a terminal.
        """
        sizes = {name: math.prod(t.shape) for name, t in self.tensors.items()}
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            bar = progress.add_task("Loading weights", total=sum(sizes.values()))

            def source(name: str, shape: tuple[int, ...]) -> Any:
                moved = move(self.tensors[name])
                if placed is not None:
                    placed[name] = moved
                mapped.release_pages()
                progress.advance(bar, sizes[name])
                return moved

            model = build_model(self.spec, self._family.names, source, self._orders)
            if self.has_draft_lm_head:
                return with_draft_lm_head(model, source(_DRAFT_LM_HEAD, model.lm_head.weight.shape))
            return model


def loaded_bytes(weight: Any, dtype: torch.dtype) -> int:
    return weight.nbytes if isinstance(weight, LazyQuantized) else math.prod(weight.shape) * dtype.itemsize


def _is_same(head: Any, embedding: Any) -> bool:
    if not isinstance(head, Tensor) or not isinstance(embedding, Tensor):
        return head is embedding
    return head.data_ptr() == embedding.data_ptr() or torch.equal(head, embedding.to(head))


def _quantized(name: str, weight: Any, format: str) -> LazyQuantized:
    """A float has its own exponent, so FP8 needs only a scale for each row."""
    group_size = cdiv(weight.shape[-1], BLOCK_SIZE) * BLOCK_SIZE if format == "fp8" else GROUP_SIZE

    def pack(device: torch.device) -> QuantizedWeight:
        packed = [quantize_onto(device, rows, format, group_size, name) for rows in _chunks(weight, device)]
        return packed[0] if len(packed) == 1 else replace(packed[0], data=torch.cat([p.data for p in packed]))

    return LazyQuantized(tuple(weight.shape), format_of(format, group_size), pack)


def _chunks(weight: Any, device: torch.device) -> Iterator[Tensor]:
    """Its unquantised rows. Of a layer's experts, only a few are on the device at a time."""
    chunks = row_chunks(weight.shape[0], math.prod(weight.shape[1:]), device)
    if isinstance(weight, LazyStack):
        for experts in chunks:
            yield replace(weight, parts=weight.parts[experts]).stack(device, weight.dtype).flatten(0, 1)
    elif isinstance(weight, LazyMerged):
        yield from (weight[rows].merge(device, torch.float32) for rows in chunks)
    else:
        yield weight.widen(device, torch.bfloat16) if isinstance(weight, LazyQuantized) else weight


def _split(tensors: dict[str, Any], name: str, parts: dict[str, tuple[int, ...]]) -> None:
    """Replace a matrix by views of its rows."""
    rows, columns = zip(*parts.values(), strict=True)
    whole = checked(tensors, name, (sum(rows), columns[0]))
    del tensors[name]
    tensors.update(zip(parts, whole.split(rows), strict=True))
