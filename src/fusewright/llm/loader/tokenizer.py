"""Loading a transformers tokenizer from a folder or the Hub.

transformers is shown a scratch folder that holds only the tokenizer's own files, in UTF-8. So it opens
nothing else, and every request to the Hub goes through `Files`, at one revision.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import transformers
from tokenizers import decoders

from fusewright.llm.loader.byte_level import decode_verbatim
from fusewright.llm.loader.files import Files, read_json

_OTHER_VOCABULARIES = ("tokenizer.model", "vocab.json", "tekken.json")
_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json")
_EXTRAS = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja")


def load_tokenizer(files: Files, config: Any) -> Any | None:
    if not (paths := _find_files(files, with_config=config is None)):
        return None  # given no vocabulary, transformers would quietly build an empty tokenizer
    try:
        with tempfile.TemporaryDirectory() as scratch:
            for name, path in paths.items():
                _copy(path, Path(scratch, name))
            if "tokenizer.json" in paths:
                loaded = _from_tokenizer_json(paths, Path(scratch), config)
            else:
                loaded = transformers.AutoTokenizer.from_pretrained(
                    scratch, config=config, trust_remote_code=False
                )
        if not isinstance(limit := loaded.model_max_length, (int, float)):  # or the first prompt would fail
            raise TypeError(f"model_max_length must be a number, got {limit!r}")
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ValueError(f"the tokenizer of {files.name} could not be loaded: {error}") from error
    if loaded.chat_template is None and (legacy := files.find("chat_template.json")):
        loaded.chat_template = read_json(legacy).get("chat_template")  # a multimodal processor's
    loaded.name_or_path = files.name
    return loaded


def _find_files(files: Files, *, with_config: bool) -> dict[str, Path]:
    def existing(*names: str) -> dict[str, Path]:
        return {name: path for name in names if (path := files.find(name))}

    if not (paths := existing("tokenizer.json")):
        if not (paths := existing(*_OTHER_VOCABULARIES)):
            files.expect("tokenizer.json")
            return {}
        paths |= existing("merges.txt", *["config.json"] * with_config)
    if settings := files.expect("tokenizer_config.json"):
        paths["tokenizer_config.json"] = settings
    return paths | existing(*_EXTRAS, *files.glob("additional_chat_templates/*.jinja"))


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.suffix == ".model":
        shutil.copyfile(source, target)
    else:
        content = source.read_bytes()
        target.write_bytes(content.decode(json.detect_encoding(content)).encode())


def _from_tokenizer_json(paths: dict[str, Path], scratch: Path, config: Any) -> Any:
    """With the generic class. A model's own keeps the vocabulary and merges, and rebuilds the rest."""
    added = {token["content"] for token in read_json(paths["tokenizer.json"]).get("added_tokens", ())}
    pad_token = None
    for name in filter(paths.__contains__, _SETTINGS):
        settings = read_json(paths[name])
        # The settings may add tokens, but neither redefine one nor make an ordinary one special as padding.
        pad_token = settings.pop("pad_token", None) or pad_token
        if listed := settings.get("added_tokens_decoder"):
            settings["added_tokens_decoder"] = {i: t for i, t in listed.items() if t["content"] not in added}
        (scratch / name).write_text(json.dumps(settings))

    loaded = transformers.PreTrainedTokenizerFast.from_pretrained(scratch)
    core = loaded.backend_tokenizer
    if pad_token := pad_token["content"] if isinstance(pad_token, dict) else pad_token:
        if core.token_to_id(pad_token) is None:
            loaded.add_tokens(pad_token, special_tokens=True)
        loaded.pad_token = pad_token

    added_tokens = loaded.added_tokens_decoder
    for role in ("bos_token", "eos_token"):  # a model's own class would have supplied defaults
        index = getattr(config, f"{role}_id", None)
        if getattr(loaded, role) is None and isinstance(index, int) and index in added_tokens:
            setattr(loaded, role, added_tokens[index].content)
    if isinstance(core.decoder, decoders.ByteLevel):
        texts = (token.content for token in added_tokens.values())
        decode_verbatim(core, (text for text in texts if core.model.token_to_id(text) is None))
    return loaded
