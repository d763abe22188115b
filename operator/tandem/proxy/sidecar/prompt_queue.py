"""The prompts that the engine has yet to compute, and how fast it computes them. No I/O.

Sizes are the routers' estimates of uncached tokens, so the speed is in the unit that they predict in, and
needs nothing of the engine. While any prompt waits, the engine is taken to work on the oldest. A first token
then shows how long that work took. A request that is not streamed shows none, and leaves at the known speed.
"""

from typing import Final

from tandem.state import PromptWork

_HALF_LIFE: Final = 120.0  # of a timing, in seconds
_MAX_DONE: Final = 0.9  # of a prompt whose first token has not come


class QueuedPrompt:
    def __init__(self, tokens: int, is_timed: bool) -> None:
        self.tokens, self.is_timed = tokens, is_timed


class PromptQueue:
    def __init__(self) -> None:
        self._prompts: dict[QueuedPrompt, None] = {}  # the oldest first
        self._tokens = 0
        self._began = 0.0  # on the oldest
        self._is_began_known = True  # and not only reckoned from the speed
        self._timed_tokens = self._timed_seconds = self._faded_at = 0.0

    @property
    def is_empty(self) -> bool:
        return not self._prompts

    def add(self, tokens: int, now: float, *, is_timed: bool) -> QueuedPrompt:
        self._drop_untimed(now)
        if not self._prompts:
            self._began, self._is_began_known = now, True
        prompt = QueuedPrompt(tokens, is_timed)
        self._prompts[prompt] = None
        self._tokens += tokens
        return prompt

    def saw_first_token(self, prompt: QueuedPrompt, now: float) -> None:
        if not (prompt.is_timed and prompt in self._prompts):
            self.remove(prompt, now)
            return
        while (oldest := self._oldest()) and not oldest.is_timed:
            self._pop(oldest)
            self._is_began_known = False
        self._pop(prompt)
        # An engine may finish prompts together or out of order. The sums are right all the same.
        if self._is_began_known:
            self._timed_tokens += prompt.tokens
            self._timed_seconds += now - self._began
        self._began, self._is_began_known = now, True

    def remove(self, prompt: QueuedPrompt, now: float) -> None:
        """Its request has ended, with or without a token."""
        if prompt in self._prompts:
            if prompt is self._oldest():
                self._began, self._is_began_known = now, False
            self._pop(prompt)

    def report(self, now: float) -> PromptWork:
        self._drop_untimed(now)
        kept: float = 0.5 ** ((now - self._faded_at) / _HALF_LIFE)
        self._timed_tokens, self._timed_seconds = self._timed_tokens * kept, self._timed_seconds * kept
        self._faded_at = now
        oldest = self._oldest()
        done = min((now - self._began) * self._speed(), oldest.tokens * _MAX_DONE) if oldest else 0.0
        return PromptWork(
            self._tokens - int(done), round(self._timed_tokens, 1), round(self._timed_seconds, 4)
        )

    def _speed(self) -> float:
        return self._timed_tokens / self._timed_seconds if self._timed_seconds > 1e-6 else 0.0

    def _oldest(self) -> QueuedPrompt | None:
        for prompt in self._prompts:
            return prompt
        return None

    def _pop(self, prompt: QueuedPrompt) -> None:
        del self._prompts[prompt]
        self._tokens -= prompt.tokens

    def _drop_untimed(self, now: float) -> None:
        while (oldest := self._oldest()) and not oldest.is_timed:
            speed = self._speed()
            if not speed or self._began + oldest.tokens / speed > now:
                return
            self._began, self._is_began_known = self._began + oldest.tokens / speed, False
            self._pop(oldest)
