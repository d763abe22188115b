"""The model: an answer is a function of the KV that it continues, so a test can check any answer."""

import hashlib
import random
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

VOCABULARY_SIZE = 49152
_TOKEN = re.compile(r"<\|\w+\|>| ?[A-Za-z]{1,8}| ?[^\sA-Za-z\d]|[\s\d]")
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
_WORDS = [f" {first}{second}" for first in _SYLLABLES for second in _SYLLABLES]

Messages = Sequence[Mapping[str, Any]]


def tokenize(text: str) -> list[int]:
    """One token for each short word, digit and sign."""
    return [zlib.crc32(piece.encode(errors="replace")) % VOCABULARY_SIZE for piece in _TOKEN.findall(text)]


def chat_prompt(messages: Messages) -> str:
    turns = (f"<|start|>{message['role']}<|text|>{_text_of(message)}<|end|>" for message in messages)
    return "".join(turns) + "<|start|>assistant<|text|>"


def _text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def kv_of(tokens: Sequence[int], adapter: str = "") -> str:
    """Stands for the KV cache of a prompt."""
    return hashlib.blake2b(repr((adapter, list(tokens))).encode(), digest_size=16).hexdigest()


def continuation(kv: str, count: int) -> list[str]:
    """The next `count` tokens. A shorter answer is the start of a longer one."""
    return random.Random(kv).choices(_WORDS, k=count)


def embedding(tokens: Sequence[int]) -> list[float]:
    source = random.Random(kv_of(tokens))
    return [source.randint(-128, 128) / 128 for _ in range(8)]


def expected_text(prompt: str | Sequence[int] | Messages, count: int, adapter: str = "") -> str:
    """The right answer of `count` tokens to a text, a list of tokens or a list of chat messages."""
    if isinstance(prompt, str):
        tokens = tokenize(prompt)
    else:
        tokens = [item for item in prompt if isinstance(item, int)]
        tokens = tokens or tokenize(chat_prompt([item for item in prompt if not isinstance(item, int)]))
    return "".join(continuation(kv_of(tokens, adapter), count))
