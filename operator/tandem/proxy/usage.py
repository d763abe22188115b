"""The tokens that a request took, as its engine said. No I/O."""

import re
from typing import Final

import msgspec

from tandem.proxy.usage_fields import Answer, Counts, read_answer

_MOST: Final = 1 << 31
_IN_TAIL: Final = re.compile(rb'"usage": ?\{(?:[^{}]|\{[^{}]*\})*\}')


class Usage:
    def __init__(self) -> None:
        self.prompt = -1  # cached ones included. -1: the engine has not said, as for the next
        self.completion = -1
        self.cached = 0

    def read(self, data: bytes) -> Answer | None:
        """Of an answer or an event. Returns it if it had a usage."""
        try:
            answer = read_answer(data)
        except (ValueError, msgspec.MsgspecError, RecursionError):
            return None
        inner = answer.response or answer.message
        if counts := answer.usage or (inner.usage if inner else None):
            self._take(counts)
            if answer.message:  # a message's first event, which knows only the prompt
                self.completion = -1
            return answer
        if timings := answer.timings:
            self.prompt, self.cached = _count(timings.cache_n + timings.prompt_n), _count(timings.cache_n)
            self.completion = _count(timings.predicted_n)
        return None

    def read_tail(self, tail: bytes) -> None:
        """The end of an answer that was too large to keep."""
        if found := _IN_TAIL.findall(tail):
            self.read(b"{%b}" % found[-1])

    def _take(self, counts: Counts) -> None:
        details = counts.prompt_tokens_details or counts.input_tokens_details
        cached = _count((details.cached_tokens if details else counts.cache_read_input_tokens) or 0)
        if counts.prompt_tokens is not None:
            self.prompt, self.cached = _count(counts.prompt_tokens), cached
        elif counts.input_tokens is not None:
            others = (counts.cache_read_input_tokens or 0) + (counts.cache_creation_input_tokens or 0)
            self.prompt, self.cached = _count(counts.input_tokens + others), cached
        elif counts.total_tokens is not None:
            self.prompt = _count(counts.total_tokens)
        self.completion = _count(counts.completion_tokens or counts.output_tokens or 0)


def _count(tokens: int) -> int:
    return min(max(tokens, 0), _MOST)
