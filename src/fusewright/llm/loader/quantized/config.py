"""What a `quantization_config` says of the files, and the variants that are refused."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from fusewright.runtime.checks import Checks

_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' earlier one
_METHODS = ("fp8", "awq", "gptq", "compressed-tensors", "mxfp4")
_TELLTALES = {"load_in_8bit": "bitsandbytes", "quant_algo": "modelopt"}  # of those that may name no method
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mxfp8-quantized"),
)
_check = Checks("quantization_config")


class QuantConfig(NamedTuple):
    method: str
    bits: tuple[int, ...]  # all that some module may have
    blocks: tuple[tuple[int, int], ...]  # likewise, the rows and columns that share a scale
    zeros_minus_one: bool = False  # GPTQ's first format
    by_gptqmodel: bool = False
    # Every module that has these bits must store `g_idx`, or zero points. Without, it would load as noise.
    act_order_bits: frozenset[int] = frozenset()
    asymmetric_bits: frozenset[int] = frozenset()


def split_config(config: dict[str, Any]) -> tuple[dict[str, Any], QuantConfig | None]:
    """The contents of config.json, as the unquantised model's config and its quantisation."""
    if isinstance(mlx := config.get("quantization"), dict) and "group_size" in mlx:
        raise _refusal("MLX's format")
    config = copy.deepcopy(config)
    levels = [level for level in (config, config.get("text_config")) if isinstance(level, dict)]
    found = [settings for level in levels for key in _KEYS if (settings := level.pop(key, None))]
    return config, _parse(found[0]) if found else None


def _parse(settings: Any) -> QuantConfig:
    if not isinstance(settings, dict):
        Checks("config").fail("quantization_config", "be an object", type(settings).__name__)
    method = settings.get("quant_method") or next((_TELLTALES[k] for k in settings if k in _TELLTALES), None)
    _supported("quant_method", method, _METHODS)
    # GPTQModel has used both of the first names, and AutoAWQ the last.
    layouts = [
        str(settings[key]).lower() for key in ("checkpoint_format", "format", "version") if settings.get(key)
    ]
    match method:
        case "fp8" if "weight_scale_semantics" in settings:
            raise _refusal("GPTQModel's FP8, whose scales are divisors (weight_scale_semantics)")
        case "awq":
            for layout in layouts:
                _supported("the AWQ version", layout, ("gemm",))
            if settings.get("backend") == "llm-awq":
                raise _refusal("AWQ in llm-awq's format")
        case "gptq":
            for layout in layouts:
                _supported("the GPTQ format", layout, ("gptq", "gptq_v2"))
            if settings.get("is_marlin_format"):
                raise _refusal("GPTQ in Marlin's format (is_marlin_format)")
        case "compressed-tensors":
            _check_compressed(settings)
    for key in ("rotation", "adapter"):  # GPTQModel's corrections, which its layers apply as they run
        if settings.get(key):
            raise _refusal(f"{method} with {key}={settings[key]!r}")
    schemes = [*_values(settings, "weights")]
    weights = schemes if method == "compressed-tensors" else settings
    # AutoRound's exports give 16 bits to the modules that they leave alone.
    bits = tuple(width for key in ("bits", "num_bits") for width in _values(weights, key) if width != 16)
    for width in bits:
        _supported(f"the bits of {method} weights", width, (4, 8))
    return QuantConfig(
        str(method),
        bits,
        ((1, 32),) if method == "mxfp4" else _blocks(weights),
        zeros_minus_one=method == "gptq" and "gptq_v2" not in layouts,
        by_gptqmodel="gptqmodel" in str(settings.get("meta")).lower(),
        act_order_bits=(
            frozenset(bits)
            if method == "gptq" and _has_scattered_groups(settings)
            else _bits_where(schemes, "actorder", (True, "group", "dynamic"))
        ),
        asymmetric_bits=_bits_where(schemes, "symmetric", (False,)),
    )


def _has_scattered_groups(gptq: dict[str, Any]) -> bool:
    """Static groups are fixed before the columns are reordered, and so stay consecutive."""
    is_act_order = bool(gptq.get("desc_act")) and all(_values(gptq, "desc_act"))
    return is_act_order and not any(_values(gptq, "static_groups"))


def _bits_where(schemes: list[Any], key: str, values: tuple[Any, ...]) -> frozenset[int]:
    """The bit widths at which each of compressed-tensors' schemes has one of these values."""
    schemes = [scheme for scheme in schemes if isinstance(scheme, dict)]
    others = {scheme.get("num_bits") for scheme in schemes if scheme.get(key) not in values}
    return frozenset({scheme.get("num_bits") for scheme in schemes} - others)


def _check_compressed(settings: dict[str, Any]) -> None:
    for layout in _values(settings.get("sparsity_config"), "format"):
        _supported("the sparsity format", layout, ("dense",))
    for layout in (settings.get("format"), *_values(settings.get("config_groups"), "format")):
        _supported("the compressed-tensors format", layout, _COMPRESSED_FORMATS)
    for location in _values(settings.get("transform_config"), "location"):
        _supported("the location of a transform", location, ("weight_input", "weight_output"))


def _blocks(settings: Any) -> tuple[tuple[int, int], ...]:
    blocks = []
    for size in _values(settings, "group_size"):
        _check.integer("group_size", size, -1)
        blocks += [(1, size)] if size > 0 else []  # -1 is the whole row
    for key in ("weight_block_size", "block_structure"):
        for block in _values(settings, key):
            if not (
                isinstance(block, list) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)
            ):
                _check.fail(key, "be two positive integers, or null", block)
            blocks.append((block[0], block[1]))
    return tuple(blocks)


def _values(settings: Any, key: str) -> Iterator[Any]:
    """Of `key` at any depth, since each maker nests its overrides for some modules differently."""
    if isinstance(settings, dict):
        if settings.get(key) is not None:
            yield settings[key]
        settings = list(settings.values())
    if isinstance(settings, list):
        for inner in settings:
            yield from _values(inner, key)


def _supported(what: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        _check.fail(what, f"be {' or '.join(map(str, choices))}", repr(value))


def _refusal(what: str) -> ValueError:
    return ValueError(f"quantization_config: {what} is not supported")
