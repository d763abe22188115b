"""What a tenant with a limit is using: its requests now, and its tokens over the last minute. No I/O.

A request that still runs counts for what it is expected to take, so no burst passes the limit unseen.
"""

from collections import deque
from typing import Final

WINDOW: Final = 60.0
_USUAL_ANSWER: Final = 256  # tokens, where a request has no lower limit
_SMOOTHING: Final = 0.1
_MIN_RATIO: Final = 0.05
_MAX_RATIO: Final = 50.0
_FREED_SHARE: Final = 0.2


def guess_tokens(prompt_tokens: int, answer_limit: int) -> int:
    return prompt_tokens + (min(answer_limit, _USUAL_ANSWER) if answer_limit > 0 else _USUAL_ANSWER)


class Spending:
    def __init__(self) -> None:
        self.requests = 0
        self._guessed = 0  # tokens, of the requests that run
        self._ratio, self._ended = 1.0, 0  # of what requests took to what was guessed
        self._seconds: deque[list[int]] = deque()  # each is a second, and the tokens of what ended in it
        self._spent = 0

    def begin(self, guess: int) -> None:
        self.requests += 1
        self._guessed += guess

    def end(self, guess: int, tokens: int, now: float, *, is_whole: bool) -> None:
        self.requests -= 1
        self._guessed -= guess
        if is_whole and guess:
            self._ended += 1
            ratio = min(max(tokens / guess, _MIN_RATIO), _MAX_RATIO)
            self._ratio += (ratio - self._ratio) * max(_SMOOTHING, 1 / self._ended)
        if not tokens:
            return
        self._spent += tokens
        if self._seconds and self._seconds[-1][0] == int(now):
            self._seconds[-1][1] += tokens
        else:
            self._seconds.append([int(now), tokens])

    def tokens(self, now: float) -> int:
        while self._seconds and self._seconds[0][0] + WINDOW <= now:
            self._spent -= self._seconds.popleft()[1]
        return self._spent + int(self._guessed * self._ratio)

    def seconds_to_relief(self, now: float) -> float:
        """Until `_FREED_SHARE` of the tokens has left the window: how long a refused client should wait."""
        freed = 0
        for second, tokens in self._seconds:
            freed += tokens
            if freed >= self._spent * _FREED_SHARE:
                return max(second + WINDOW - now, 0.0)
        return WINDOW
