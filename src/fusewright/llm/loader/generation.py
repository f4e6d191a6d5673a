"""Corrections to a checkpoint's generation config. Bad values pass through, to be refused by name later."""

from typing import Any


def with_top_k_off(config: dict[str, Any]) -> dict[str, Any]:
    """llama.cpp and vLLM turn top-k off with -1, and transformers with 0."""
    return config | {"top_k": 0} if config.get("top_k") == -1 else config


def with_eos_token(config: dict[str, Any], token: int | None) -> dict[str, Any]:
    """A chat fine-tune often names its end-of-turn token in the tokenizer alone."""
    named = config.get("eos_token_id")
    ids = [] if named is None else [named] if isinstance(named, int) else named
    if token is None or not isinstance(ids, list) or token in ids:
        return config
    return config | {"eos_token_id": [*ids, token]}
