"""A prompt as a chain of hashes, each of a longer prefix.

Hashes cover the JSON as the client wrote it. That needs no tokenizer, and one client writes alike each time.
"""

import struct
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import Final

from msgspec import Raw
from xxhash import xxh3_64_intdigest as digest

from tandem.engines.bounded_json import MAX_ITEMS, first_items
from tandem.engines.fields import start_of
from tandem.proxy.prompt.fields import PromptFields, read_fields, read_role
from tandem.proxy.prompt.tokens import estimate_tokens

_STARTS: Final = [0, 256, 512, *(int(1024 * 1.25**n) for n in range(72))]
_STEPS: Final = [slice(*edges) for edges in pairwise(_STARTS)]
_LATEST_MESSAGES: Final = 24
_SUMMARY: Final = struct.Struct(">4Q")


class Prompt:
    """`hashes[i]` is the hash of the first `ends[i]` bytes."""

    def __init__(self, seed: int) -> None:
        self.hashes: list[int] = []
        self.ends: list[int] = []
        # `root` is the hash of what conversations share: tools and system prompt, or else the first bytes.
        self.state = self.root = self.first_turn = seed
        self.size = self.tokens = self.root_end = self.first_turn_end = 0

    def tokens_in(self, length: int) -> int:
        """By estimate, in its first so many bytes."""
        return length * self.tokens // self.size

    def summary(self) -> bytes:
        """Enough hashes for another router to find the prompt, and whatever continues it."""
        hashes = self.hashes
        return _SUMMARY.pack(self.root, hashes[len(hashes) // 2], hashes[max(len(hashes) - 2, 0)], hashes[-1])

    def add(self, parts: Sequence[Raw | memoryview]) -> None:
        # Routers of different releases compare these hashes, so the formula must stay.
        seed = self.state
        for part in parts:
            self.state ^= digest(part, seed)
            self.size += len(part)
            self.hashes.append(self.state)
            self.ends.append(self.size)
            seed += 1

    def add_in_steps(self, part: Raw) -> None:
        """For text that may differ anywhere. The steps grow, so that a long prompt costs few hashes."""
        view = memoryview(part)
        self.add([view[step] for step in _STEPS[: bisect_left(_STARTS, len(part))]])


def read_summary(summary: bytes) -> tuple[int, ...]:
    """The hashes in a `Prompt.summary`, the longest prefix last."""
    return _SUMMARY.unpack(summary)


def read_prompt(body: bytearray) -> Prompt:
    return prompt_of(read_fields(body), body)


def prompt_of(request: PromptFields, body: bytearray) -> Prompt:
    # An adapter is chosen by the model's name, or by `lora`, and has a cache of its own. So has each salt.
    prompt = Prompt(digest(request.lora, digest(request.cache_salt, digest(request.model))))
    if request.tools or request.system or request.instructions:
        prompt.add([part for part in (request.tools, request.system, request.instructions) if part])
    turns = _turns(request)
    is_cut = len(turns) == MAX_ITEMS  # its later turns all have the same hashes, and so keep their pod
    while turns and len(prompt.hashes) < _LATEST_MESSAGES and _is_instruction(turns[0]):
        prompt.add_in_steps(turns.pop(0))
    prompt.root, prompt.root_end = prompt.state, prompt.size
    prompt.add_in_steps(turns[0] if turns else request.prompt or request.input or request.text_input)
    prompt.first_turn, prompt.first_turn_end = prompt.state, prompt.size
    if prompt.hashes and not prompt.root_end:
        prompt.root, prompt.root_end = prompt.hashes[0], prompt.ends[0]
    kept = len(prompt.hashes)
    prompt.add(turns[1:])
    if len(turns) > _LATEST_MESSAGES:
        del prompt.hashes[kept:-_LATEST_MESSAGES], prompt.ends[kept:-_LATEST_MESSAGES]
    if is_cut:
        prompt.size = len(body)
    prompt.tokens = _count_tokens(request.prompt) or estimate_tokens(body, prompt.size)
    return prompt


def _turns(request: PromptFields) -> list[Raw]:
    if isinstance(request.messages, list):
        return request.messages
    if start_of(request.input).startswith(b"["):
        return first_items(request.input)
    return []


def _is_instruction(turn: Raw) -> bool:
    # Nearly every client writes the role first or last; looking there saves reading a long message again.
    edges = start_of(turn) + memoryview(turn)[-32:]
    if b'"role"' in edges:
        return b'"system"' in edges or b'"developer"' in edges
    return edges.startswith(b"{") and read_role(turn) in (b'"system"', b'"developer"')


def _count_tokens(prompt: Raw) -> int:
    """The length of a list of token ids, or 0 for anything else."""
    if not (prompt and start_of(prompt).lstrip(b"[ \t\r\n")[:1].isdigit()):
        return 0
    return bytes(prompt).count(b",") + 1
