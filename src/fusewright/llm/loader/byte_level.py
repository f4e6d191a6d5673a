"""Added tokens in a byte-level vocabulary."""

from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers


def decode_verbatim(core: Tokenizer, tokens: Iterable[str]) -> None:
    """Make `tokens`, which are stored as plain text, decode to that text.

    The ByteLevel decoder would read the "ü" of "Küche" as the byte 0xFC, so each is respelled first.
    """
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    misread = [token for token in tokens if core.decoder.decode([token]) != token]
    respellings = [
        decoders.Replace(_exactly(token), to_bytes.pre_tokenize_str(token)[0][0])
        for token in sorted(misread, key=len, reverse=True)  # a respelling is longer, so never matches again
    ]
    if respellings:
        core.decoder = decoders.Sequence([*respellings, core.decoder])


def _exactly(text: str) -> Regex:
    return Regex(r"\A" + "".join(rf"\x{{{ord(character):x}}}" for character in text) + r"\z")
