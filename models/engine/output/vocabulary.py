"""The bytes that each token stands for."""

import re
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # as SentencePiece spells a byte
BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}  # as byte-level BPE does


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._word = tokenizer.encode("a", add_special_tokens=False)  # at a text's start, a token may lose its space
        self._word_length = len(self._decode(self._word))
        self._known: dict[int, bytes] = {}

    def _decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def __getitem__(self, token: int) -> bytes:
        """Empty for the rows by which a model's head is padded beyond its tokenizer."""
        if token not in self._known:
            self._known[token] = self._spell(token)
        return self._known[token]

    def _spell(self, token: int) -> bytes:
        if not (name := self.tokenizer.convert_ids_to_tokens(token)):
            return b""
        text = self._decode([*self._word, token])[self._word_length :]
        if "\ufffd" in text and (byte := BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        if "\ufffd" in text and set(name) <= BYTE_OF.keys():
            return bytes(BYTE_OF[character] for character in name)
        return text.encode()
