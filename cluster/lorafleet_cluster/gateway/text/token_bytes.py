"""A token's own bytes, which its decoded text can lose."""

import re

UNFINISHED = "\N{REPLACEMENT CHARACTER}"
SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's
FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary writes visible bytes as themselves, and the others from U+0100 on.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
BYTES = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + n): b for n, b in enumerate(_HIDDEN)}


def token_bytes(piece: str, text: str) -> bytes:
    """`piece` is the token in its vocabulary, and `text` is what it decodes to alone."""
    if text != piece and (fallback := FALLBACK.fullmatch(piece)):
        return bytes.fromhex(fallback[1])
    if UNFINISHED in text and all(character in BYTES for character in piece):
        return bytes(BYTES[character] for character in piece)
    if piece.replace(SPACE_MARK, " ") == f" {text}":  # the decoder took it for a text's first
        return f" {text}".encode()
    return text.encode()
