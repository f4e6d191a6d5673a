"""`fusewright.load`: from a source to a model on a device."""

import functools
import importlib.util
import logging
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from fusewright.llm.api import speculation
from fusewright.llm.api.config import summarize
from fusewright.llm.api.frontend import MAX_BATCH, EngineConfig, Frontend
from fusewright.llm.api.generation_config import check_generation_config
from fusewright.llm.api.llm import LLM
from fusewright.llm.api.sync import WeightSync
from fusewright.llm.backends.device import DeviceModel, Placer, TorchDeviceModel
from fusewright.llm.backends.webgpu import backend as webgpu
from fusewright.llm.loader.checkpoint import Checkpoint
from fusewright.llm.loader.files import Files
from fusewright.llm.loader.generation import with_eos_token
from fusewright.llm.loader.sources import open_checkpoint
from fusewright.llm.loader.tokenizer import load_tokenizer
from fusewright.llm.loader.weights import HostWeights
from fusewright.llm.models.family import Family
from fusewright.ops.quantized_linear.weight import FORMATS
from fusewright.runtime.backend import requested_backend, triton_unavailable_reason, uses_kernels
from fusewright.runtime.checks import FLOAT_DTYPES, Checks
from fusewright.runtime.devices import WEBGPU, find_device
from fusewright.webgpu import ComputeEngine
from fusewright.webgpu.adapters import prefers_webgpu

_check = Checks("load")


def load(
    source: Any,
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    quantize: str | None = None,
    max_context: int | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    continuous_batching: bool = False,
    prefix_caching: bool = False,
    max_batch: int = MAX_BATCH,
    cache_gib: float | None = None,
    speculate: str | None = None,
    draft: Any = None,
) -> LLM:
    """Load a language model, or the text model inside a multimodal one, for generation.

    Args:
        source: a Hub name, a folder, a GGUF file (on the Hub, `owner/repository:Q4_K_M` or
            `owner/repository/file.gguf`), or a transformers model. A model is left unchanged, and shares
            those of its weights that already have the wanted device and dtype. A PEFT model, or the
            folder or Hub name of a LoRA adapter, is merged into a copy.
        device: `cpu`, `cuda`, `cuda:N`, `webgpu`, or `auto`: CUDA if Triton works there, else a hardware
            WebGPU adapter, else PyTorch.
        dtype: `auto` is the checkpoint's own on a GPU. On a CPU it is float32, beside which 16-bit and
            quantised matrices may be held in float16.
        quantize: "int8", "int4" or "fp8", to quantise the matrices while loading.
        max_context: the most tokens of a prompt and its completion. None is the model's own limit.
        tokenizer: a transformers tokenizer, or the name or folder of one, in place of the checkpoint's.
        revision: a branch, tag or commit of the Hub repository that `source` names.
        adapter: the folder or Hub name of a PEFT LoRA adapter, which is merged while loading.
        continuous_batching: calls from all threads share one running batch. In 16 bits a call's rounding,
            and so its text, may then depend on the others.
        prefix_caching: calls reuse the KV cache of earlier calls' prefixes. The same holds for rounding.
        max_batch: the most requests that decode together, up to 256, or 16 on WebGPU.
        cache_gib: the most memory for the KV cache. None lets it grow into what the device has free.
        speculate: "lookup" drafts tokens from a request's own prompt and output, and verifies several in one
            step. "mtp" drafts them with the checkpoint's MTP head. "auto" uses lookup and any such head,
            and means none on WebGPU.
        draft: a source: a smaller model with the same vocabulary, which drafts tokens.
    """
    if quantize is not None:
        _check.choice("quantize", quantize, tuple(FORMATS))
    settings = EngineConfig(continuous_batching, prefix_caching, max_batch, cache_gib)
    requested_dtype = _parse_dtype(dtype)
    engine = _webgpu_engine(device, requested_dtype)
    if engine is not None and (prefix_caching or cache_gib is not None):
        name = "prefix_caching" if prefix_caching else "cache_gib"
        raise ValueError(f"load: {name} needs a paged KV cache, which webgpu does not have")
    target = find_device(_check, "cpu" if engine else device)
    speculation.check_request(speculate, draft, on_webgpu=engine is not None)
    checkpoint = open_checkpoint(source, revision, adapter)
    if max_context is not None:
        _check.integer("max_context", max_context, 1, checkpoint.spec.max_positions)
    check_generation_config(checkpoint.generation_config, checkpoint.generation_config_source)
    given_tokenizer, tokenizer = tokenizer is not None, _find_tokenizer(tokenizer, checkpoint)
    generation_config, end_of_turn = _end_tokens(
        checkpoint, tokenizer.eos_token_id if given_tokenizer else None
    )
    if draft is not None:
        draft = open_checkpoint(draft, None)
        speculation.check_vocabulary(checkpoint, tokenizer, draft)
    if engine is not None and checkpoint.spec.moe_layers:
        if device != "auto":
            raise ValueError("load: webgpu does not run mixtures of experts; use device='cuda' or 'cpu'")
        engine = None

    weights = HostWeights(
        checkpoint.spec, checkpoint.family, checkpoint.open_tensors(), can_gather=engine is None
    )
    if speculate in ("mtp", "auto") and engine is None:
        _add_mtp_head(weights, checkpoint, is_required=speculate == "mtp")
    if quantize is not None:
        weights.quantize(quantize)
    place: Placer
    model: DeviceModel
    if engine is not None:
        stored = torch.float32 if weights.stored_dtype == torch.float64 else weights.stored_dtype
        place = functools.partial(webgpu.WebGPUDeviceModel, engine=engine, dtype=requested_dtype or stored)
        model = place(weights, share=False)
        if max_context is not None and max_context > model.max_context:
            _check.fail("max_context", f"be at most {model.max_context} on {engine.adapter}", max_context)
    else:
        chosen = requested_dtype or _auto_dtype(weights.stored_dtype, target, checkpoint.family)
        if uses_kernels("load", target, chosen):
            if chosen.itemsize == 2:
                weights.add_draft_lm_head()
        elif device == "auto" and requested_backend() == "auto":
            _warn_of_reference_path(target)
        place = functools.partial(TorchDeviceModel, device=target, dtype=chosen, may_narrow=dtype == "auto")
        model = place(weights, share=checkpoint.may_be_shared)
        if draft is not None:
            draft_weights = HostWeights(draft.spec, draft.family, draft.open_tensors())
            draft = place(draft_weights, share=draft.may_be_shared)
        settings = replace(
            settings, speculation=speculation.Speculation(speculate in ("lookup", "auto"), draft)
        )
    frontend = Frontend(
        model, tokenizer, generation_config, max_context or model.max_context, settings, end_of_turn
    )
    sync = WeightSync(frontend, place, checkpoint, weights, quantize)
    if checkpoint.in_memory and adapter is None:
        sync.remember(source)
    return LLM(frontend, summarize(checkpoint.spec), sync)


def _add_mtp_head(weights: HostWeights, checkpoint: Checkpoint, *, is_required: bool) -> None:
    """A head that was not asked for by name never keeps its model from loading."""
    try:
        if checkpoint.family.may_have_mtp and (tensors := checkpoint.open_mtp()):
            weights.add_mtp_head(tensors)
        elif is_required:
            raise ValueError(
                "load: speculate='mtp' needs an MTP head, and this checkpoint has none. Qwen3.5's published"
                " files have one, which transformers drops when it loads them; 'auto' works either way"
            )
    except (OSError, ValueError) as error:
        if is_required:
            raise
        warnings.warn(f"the MTP head is not used: {error}", stacklevel=3)


def _webgpu_engine(device: Any, dtype: torch.dtype | None) -> ComputeEngine | None:
    """An engine, if that is where the model should run."""
    if device == "auto":
        usable = requested_backend() == "auto" and dtype != torch.float64
        return ComputeEngine() if usable and prefers_webgpu() else None
    if device != WEBGPU:
        return None
    webgpu.require_auto("load")
    if dtype == torch.float64:
        _check.fail("dtype", "be bfloat16, float16 or float32 on webgpu", dtype)
    return ComputeEngine()


def _parse_dtype(dtype: Any) -> torch.dtype | None:
    if dtype == "auto":
        return None
    parsed = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if parsed not in FLOAT_DTYPES:
        _check.fail("dtype", "be auto, bfloat16, float16, float32 or float64", repr(dtype))
    return parsed


def _auto_dtype(stored: torch.dtype, device: torch.device, family: Family) -> torch.dtype:
    if device.type == "cpu":  # most CPUs are far slower in 16 bits
        return torch.promote_types(stored, torch.float32)
    with torch.cuda.device(device):
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if family.overflows_float16 and stored.itemsize == 2:
        return torch.bfloat16 if has_bfloat16 else torch.float32
    return torch.float16 if stored == torch.bfloat16 and not has_bfloat16 else stored


def _find_tokenizer(given: Any, checkpoint: Checkpoint) -> Any | None:
    if given is None:
        return checkpoint.open_tokenizer()
    if isinstance(given, (str, os.PathLike)):
        if (loaded := load_tokenizer(Files(given), None)) is None:
            raise FileNotFoundError(f"no tokenizer was found in {given}")
        return loaded
    if not hasattr(given, "apply_chat_template"):
        _check.fail(
            "tokenizer", "be a transformers tokenizer, a name or a folder", type(given).__name__, TypeError
        )
    return given


def _end_tokens(checkpoint: Checkpoint, eos_token: int | None) -> tuple[Mapping[str, Any], int | None]:
    """The generation config and the end token for chats alone, given the end token of `tokenizer=`.

    A model in memory stops where its own `generate` would, but an answer must not run on past its turn.
    One that names no end token is meant not to stop.
    """
    config = checkpoint.generation_config
    if checkpoint.in_memory:
        return config, None if config.get("eos_token_id") in (None, []) else eos_token
    return with_eos_token(dict(config), eos_token), None


@functools.cache  # so that it is said once
def _warn_of_reference_path(device: torch.device) -> None:
    if importlib.util.find_spec("wgpu") is None:
        on_cpu = "the fused kernels need a CUDA GPU, or any other GPU and `pip install 'fusewright[webgpu]'`"
    else:
        on_cpu = "no GPU was found that the fused kernels can use, through CUDA or WebGPU"
    reason = on_cpu if device.type == "cpu" else triton_unavailable_reason(device)
    if reason:
        logging.getLogger("fusewright").warning("Running on the slower PyTorch reference path: %s.", reason)
