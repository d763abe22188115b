"""One request, as it passes through the stages of a router or a sidecar.

Whatever a stage learns about the request goes here, for later stages and for its log line and metrics.
The client's connection is the `Exchange`, which only the first and the last stage touch.
"""

import re
from collections.abc import Callable
from typing import Final, TypeVar, TypeVarTuple

import msgspec

from tandem.engines.bounded_json import TooManyFields
from tandem.engines.route import Route
from tandem.proxy.members import Member
from tandem.proxy.relay.errors import HttpError
from tandem.proxy.relay.headers import Headers
from tandem.proxy.spending import Spending
from tandem.proxy.usage import Usage

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

STATUS_CLIENT_LEFT: Final = 499  # as in nginx: only for logs and metrics, and never sent
_HALF_CHARACTER: Final = re.compile(rb"(?i)\\ud[89ab]..(?!\\ud[c-f])")


class Attempt:
    """One try at a member: a router's at a decode pod, or a decode sidecar's at a prefill pod."""

    def __init__(self, member: Member, began: float) -> None:
        self.member, self.began = member, began
        self.state = member.state  # at that time; the engine may have restarted since
        self.failure = ""  # a retry reason, or a hand-off's outcome
        self.broke_engine = False  # of a prefill: its engine died or failed, as opposed to stalling


class Request:
    def __init__(self, id: bytes, route: Route, path: bytes, headers: Headers, arrived: float) -> None:
        self.id, self.route, self.path = id, route, path
        self.query = b""  # with its "?", on a route that keeps it
        self.headers = headers  # as the client sent them
        self.forwarded = b""  # the header lines that go on to every next hop
        self.body = bytearray()
        self.is_form = False  # the body is multipart/form-data
        self.asks_for_stream = False
        self.attempts: list[Attempt] = []
        # Times are `time.monotonic()`. Those of tokens stay 0 unless the answer is streamed.
        self.arrived = arrived
        self.first_token = self.last_token = 0.0
        self.later_tokens = 0  # how many came after the first
        self.tenant = ""
        self.usage = Usage()
        self.prompt_tokens = 0  # by estimate, where a stage has needed one
        self.spending: Spending | None = None  # its tenant's, if that has a limit
        self.expected_tokens = 0  # what it counts for in `spending` while it runs

    @property
    def target(self) -> bytes:
        return self.path + self.query

    @property
    def expects_stream(self) -> bool:
        streams = self.route.streams
        return self.asks_for_stream if streams is None else streams

    def tokens_used(self) -> tuple[int, int]:
        """Of the prompt and of the answer: what the engine said, or else an estimate and the events."""
        usage, events = self.usage, self.later_tokens + 1 if self.first_token else 0
        prompt = usage.prompt if usage.prompt >= 0 else self.prompt_tokens
        return prompt, usage.completion if usage.completion >= 0 else events

    def end_spending(self, now: float, *, has_cost: bool) -> None:
        if self.spending:
            prompt, completion = self.tokens_used()
            tokens = prompt + completion if has_cost else 0
            self.spending.end(
                self.expected_tokens, tokens, now, is_whole=has_cost and self.usage.completion >= 0
            )
            self.spending = None

    def release_body(self) -> None:
        """Once the answer has begun there is no retry, and a stream may last for an hour."""
        self.body = bytearray()


def read_json(decode: Callable[[*Ts], T], *arguments: *Ts) -> T:
    """Calls a decoder of a request's body, and turns its errors into a 400."""
    try:
        return decode(*arguments)
    except RecursionError:
        raise HttpError(400, "invalid_json", "The body is nested too deeply.") from None
    except TooManyFields as error:
        raise HttpError(400, "too_many_fields", str(error)) from None
    except (ValueError, msgspec.MsgspecError) as problem:
        raise HttpError(400, "invalid_json", _explain(str(problem), arguments)) from None


def _explain(error: str, arguments: tuple[object, ...]) -> str:
    # msgspec calls such a text truncated.
    if any(isinstance(each, bytearray) and _HALF_CHARACTER.search(each) for each in arguments):
        error = "a \\u escape is half of a surrogate pair, as when a text is cut in the middle of an emoji"
    return f"The body must be a JSON object: {error}."
