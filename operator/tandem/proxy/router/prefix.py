"""Prompts as chains of hashes, and a bounded memory of which engines have been sent which.

Hashes cover the JSON as the client wrote it. That needs no tokenizer, and one client writes alike each time.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw
from xxhash import xxh3_64_intdigest as digest

BYTES_A_TOKEN = 4
_SMALLEST_STEP = 256
_LATEST_MESSAGES = 24
_MOST_HOLDERS = 8
_ABSENT = Raw()


class _Request(msgspec.Struct, gc=False):
    model: Raw = _ABSENT
    cache_salt: Raw = _ABSENT
    lora: Raw = _ABSENT
    tools: Raw = _ABSENT
    system: Raw = _ABSENT
    instructions: Raw = _ABSENT
    prompt: Raw = _ABSENT
    input: Raw = _ABSENT
    messages: list[Raw] | str | float | bool | dict[str, Any] | None = (
        None  # the engine refuses all but a list
    )


class _Message(msgspec.Struct, gc=False):
    role: Any = ""


_read_request = msgspec.json.Decoder(_Request).decode
_read_message = msgspec.json.Decoder(_Message).decode


class Prompt:
    """`marks[i]` is the hash of the first `ends[i]` bytes."""

    __slots__ = ("anchor", "anchor_end", "ends", "marks", "root", "shared_end", "size", "state", "tokens")

    def __init__(self, seed: int) -> None:
        self.marks: list[int] = []
        self.ends: list[int] = []
        self.state = seed
        self.size = self.tokens = 0
        # Many conversations begin with the same tools and system prompt: `root` stands for that part,
        # and `anchor` for one conversation, by its first turn.
        self.root = self.anchor = seed
        self.shared_end = self.anchor_end = 0

    def add(self, part: Raw) -> None:
        self.state = digest(part, self.state)
        self.size += len(part)
        self.marks.append(self.state)
        self.ends.append(self.size)

    def add_in_steps(self, part: Raw) -> None:
        """For text that may differ anywhere. The steps grow, so that a long prompt costs few hashes."""
        view, start, state = memoryview(part), 0, self.state
        size = len(view)
        while start < size:
            end = start + max(_SMALLEST_STEP, start >> 2)
            state = digest(view[start:end], state)
            start = min(end, size)
            self.marks.append(state)
            self.ends.append(self.size + start)
        self.state = state
        self.size += size


def read_prompt(body: bytearray) -> Prompt:
    request = _read_request(body)
    # An adapter is chosen by the model's name, or by `lora`, and has a cache of its own. So has each salt.
    prompt = Prompt(digest(request.lora, digest(request.cache_salt, digest(request.model))))
    for part in (request.tools, request.system, request.instructions):
        if part:
            prompt.add(part)
    turns = _turns(request)
    while turns and len(prompt.marks) < _LATEST_MESSAGES and _is_instruction(turns[0]):
        prompt.add_in_steps(turns.pop(0))
    prompt.root, prompt.shared_end = prompt.state, prompt.size
    prompt.add_in_steps(turns[0] if turns else request.prompt or request.input)
    prompt.anchor, prompt.anchor_end = prompt.state, prompt.size
    if prompt.marks and not prompt.shared_end:
        prompt.root = prompt.marks[0]
    kept = len(prompt.marks)
    for turn in turns[1:]:
        prompt.add(turn)
    if len(turns) > _LATEST_MESSAGES:
        del prompt.marks[kept:-_LATEST_MESSAGES], prompt.ends[kept:-_LATEST_MESSAGES]
    prompt.tokens = _count_tokens(request.prompt) or prompt.size // BYTES_A_TOKEN
    return prompt


def _turns(request: _Request) -> list[Raw]:
    if isinstance(request.messages, list):
        return request.messages
    if _start(request.input).startswith(b"["):
        return msgspec.json.decode(request.input, type=list[Raw])
    return []


def _is_instruction(turn: Raw) -> bool:
    # Nearly every client writes the role first or last; looking there saves reading a long message again.
    edges = _start(turn) + memoryview(turn)[-32:]
    if b'"role"' in edges:
        return b'"system"' in edges or b'"developer"' in edges
    return edges.startswith(b"{") and _read_message(turn).role in ("system", "developer")


def _count_tokens(prompt: Raw) -> int:
    """The length of a list of token ids, or 0 for anything else."""
    if not (prompt and _start(prompt).lstrip(b"[ \t\r\n")[:1].isdigit()):
        return 0
    return bytes(prompt).count(b",") + 1


def _start(value: Raw) -> bytes:
    return bytes(memoryview(value)[:32])


class PrefixIndex:
    """Holders are boot ids, so a restarted engine is forgotten. Two generations make a cheap LRU."""

    def __init__(self, generation: int = 80_000) -> None:
        self._generation = generation
        self._young: dict[int, tuple[str, ...]] = {}
        self._old: dict[int, tuple[str, ...]] = {}

    def __len__(self) -> int:
        return len(self._young) + len(self._old)

    def holders(self, mark: int) -> Sequence[str]:
        return self._young.get(mark) or self._old.get(mark) or ()

    def matched(self, prompt: Prompt, boot: str) -> int:
        for mark, end in zip(reversed(prompt.marks), reversed(prompt.ends), strict=True):
            if boot in self.holders(mark):
                return end
        return 0

    def record(self, prompt: Prompt, boot: str) -> None:
        if len(self._young) >= self._generation:
            self._old, self._young = self._young, {}
        young, alone = self._young, (boot,)
        for mark in prompt.marks:
            holders = young.get(mark)
            if holders is None or boot not in holders:
                holders = holders or self._old.get(mark, ())
                if boot not in holders:
                    holders = holders[1 - _MOST_HOLDERS :] + alone
                young[mark] = holders
