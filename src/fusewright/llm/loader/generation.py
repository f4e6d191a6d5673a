"""A correction to a checkpoint's generation config. Bad values pass through, to be refused by name later."""

from typing import Any


def with_eos_token(config: dict[str, Any], token: int | None) -> dict[str, Any]:
    """A chat fine-tune often names its end-of-turn token in the tokenizer alone."""
    named = config.get("eos_token_id")
    ids = [] if named is None else [named] if isinstance(named, int) else named
    if token is None or not isinstance(ids, list) or token in ids:
        return config
    return config | {"eos_token_id": [*ids, token]}
