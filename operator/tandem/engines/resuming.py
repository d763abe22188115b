"""How an engine continues an answer that another pod began, and what all engines share in that.

Nothing here has a socket: the sidecar passes in `ask`, which posts JSON to its own engine.
"""

import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, Protocol

import msgspec

from tandem.engines.bounded_json import SMALL_BYTES, first_items, read_object
from tandem.engines.fields import NULL, NULL_OR_FALSE, NULL_OR_ONE, Fields, has_only, raw, start_of

CHAT, COMPLETIONS = b"/v1/chat/completions", b"/v1/completions"
MESSAGES, RESPONSES = b"/v1/messages", b"/v1/responses"

Ask = Callable[[bytes, object], Awaitable[dict[str, Any]]]


class Obstacle:
    """Why a stream is not resumed. These are labels of a metric."""

    CHOICES: Final = "several_choices"
    GRAMMAR: Final = "grammar"
    UNSUPPORTED: Final = "unsupported"  # another field of the request, or a kind of event
    CHECK: Final = "check_failed"
    OVERLAP: Final = "overlap_differs"
    REFUSED: Final = "refused"  # by the engine or the sidecar that was to go on
    MEMORY: Final = "memory"
    SECOND_ENGINE: Final = "second_engine"
    OTHER_WEIGHTS: Final = "other_kv_key"
    NO_POD: Final = "no_pod"
    TIMEOUT: Final = "request_timeout"  # the sidecar's has passed
    ALL: Final = (
        *(CHOICES, GRAMMAR, UNSUPPORTED, CHECK, OVERLAP, REFUSED),
        *(MEMORY, SECOND_ENGINE, OTHER_WEIGHTS, NO_POD, TIMEOUT),
    )


class CannotResume(Exception):
    def __init__(self, obstacle: str, why: str = "") -> None:
        super().__init__(why or obstacle)
        self.obstacle = obstacle


@dataclass(frozen=True)
class Mark:
    """A point in an answer: how many ids and characters it had by then."""

    ids: int
    reasoning: int
    text: int


@dataclass
class Output:
    """A part of an answer. A chat's thinking comes before its text."""

    reasoning: str = ""
    text: str = ""
    ids: list[int] = field(default_factory=list)
    has_call: bool = False


@dataclass
class Sent(Output):
    """What the client has had of an answer."""

    marks: list[Mark] = field(default_factory=list)  # the last few, the newest last
    prompt_ids: bytes = b""  # with commas between, since a long prompt would be a million objects
    prompt_tokens: int = 0


@dataclass(frozen=True)
class Continuation:
    """The request that gives the rest of an answer, and how its stream joins the first."""

    fields: Fields
    moved: int  # tokens of the answer that are now part of the prompt
    overlap: str = ""  # the end of the sent text, which must come again and is dropped
    prompt_tokens: int = 0  # what the engine must say of the new prompt, where it says so at the start
    is_spent: bool = False  # the limit is reached. The engine is asked for one token, which is dropped
    stops: tuple[str, ...] = ()  # for the sidecar to match, since the engine does not see across the cut
    carry: str = ""  # text that the first engine made and held back


class Resuming(Protocol):
    """Each method may raise CannotResume."""

    def recording_fields(self, path: bytes, fields: Fields) -> Fields:
        """What to add to the request so that its stream has token ids, if a continuation needs them."""

    async def continuation(
        self, path: bytes, fields: Fields, sent: Sent, ask: Ask, tries: int
    ) -> Continuation:
        """`tries` counts earlier continuations of this cut that were of no use."""

    async def check(self, sent: Sent, first: Output, ask: Ask) -> None:
        """Looks at how the continuation begins, before the client gets any of it."""


# What no engine can continue.

_NO_LIST: Final = (b"null", b"[]")
_ONE_CHOICE: Final = {"n": NULL_OR_ONE, "best_of": NULL_OR_ONE, "use_beam_search": NULL_OR_FALSE}
_PLAIN: Final = {"echo": NULL_OR_FALSE, "background": NULL_OR_FALSE, "previous_response_id": NULL}
_FREE_TOOL_CHOICE: Final = re.compile(rb'null|"auto"|"none"|\{\s*"type"\s*:\s*"(?:auto|none)"')
_ANY_TEXT: Final = re.compile(rb'null|\{\s*"type"\s*:\s*"text"')


def refuse_what_cannot_resume(
    fields: Fields, grammars: Collection[str], plain: Mapping[str, tuple[bytes, ...]]
) -> None:
    """Of an engine's own fields, `grammars` must be unset, and `plain` written so as to have no effect."""
    if not has_only(fields, _ONE_CHOICE):
        raise CannotResume(Obstacle.CHOICES)
    if _has_grammar(fields) or any(is_set(fields, name) for name in grammars):
        raise CannotResume(Obstacle.GRAMMAR)
    if not (has_only(fields, _PLAIN) and has_only(fields, plain)):
        raise CannotResume(Obstacle.UNSUPPORTED)


def _has_grammar(fields: Fields) -> bool:
    if "tool_choice" in fields and not _FREE_TOOL_CHOICE.match(start_of(fields["tool_choice"])):
        return True
    formats = [fields["response_format"]] if "response_format" in fields else []
    for name in ("text", "output_config"):  # of responses, and of messages
        if name in fields and start_of(fields[name]).startswith(b"{"):
            formats += [value for key, value in read_object(fields[name]).items() if key == "format"]
    return not all(_ANY_TEXT.match(start_of(each)) for each in formats)


def is_set(fields: Fields, name: str) -> bool:
    return name in fields and start_of(fields[name]) not in _NO_LIST


# Building a continuation.

COMPLETION_DEFAULTS: Final = {"max_tokens": raw(16)}  # OpenAI's, which vLLM and SGLang follow
SAMPLE_QUESTION: Final = {"role": "user", "content": "Hi"}  # for testing how a chat template behaves


def value_of(fields: Fields, name: str, kind: Any) -> Any:
    """None if the field is absent or null."""
    if len(fields.get(name, b"")) > SMALL_BYTES and not start_of(fields[name]).startswith(b'"'):
        raise CannotResume(Obstacle.MEMORY, f"`{name}` is too large")  # it could be a million objects
    return msgspec.json.decode(fields[name], type=kind | None) if name in fields else None


def lowered(fields: Fields, limits: Collection[str], moved: int) -> tuple[Fields, bool]:
    """The request with its limits on new tokens less `moved`, and whether the first that it has is spent."""
    left = {
        name: most - moved
        for name in limits
        if (most := value_of(fields, name, int)) is not None and most > 0
    }
    edits = {name: raw(max(count, 1)) for name, count in left.items()}
    if least := value_of(fields, "min_tokens", int):
        edits["min_tokens"] = raw(max(least - moved, 0))
    return fields | edits, next(iter(left.values()), 1) < 1


def appended(items: msgspec.Raw, item: object) -> msgspec.Raw:
    """A JSON array that is not empty, with one more item."""
    return msgspec.Raw(b"".join([memoryview(items)[:-1], b",", msgspec.json.encode(item), b"]"]))


def last_item(items: msgspec.Raw) -> Fields:
    """Of a conversation."""
    found = first_items(items)
    if not found or not bytes(memoryview(items)[:-1]).rstrip().endswith(bytes(found[-1])):
        raise CannotResume(Obstacle.UNSUPPORTED, "the conversation is empty, or has too many messages")
    return read_object(found[-1])


def refuse_last_assistant_message(items: msgspec.Raw) -> None:
    """With ours after it, the client's own start of the answer would become a turn that has ended."""
    if value_of(last_item(items), "role", str) == "assistant":
        raise CannotResume(Obstacle.UNSUPPORTED, "the last message is the assistant's")


def split_overlap(text: str, fields: Fields, tries: int) -> tuple[str, str]:
    """The text to put in the prompt, and its end, which is left to come again.

    White space often joins the next token, and a full stop the `<` of a tool call. If the model does not
    repeat them, the next try keeps them.
    """
    kept = text if tries else text.rstrip(" \t\r\n." if is_set(fields, "tools") else " \t\r\n")
    return kept, text[len(kept) :]


def text_prompt(fields: Fields) -> str:
    if not start_of(fields["prompt"]).startswith(b'"'):
        raise CannotResume(Obstacle.UNSUPPORTED, "the prompt is not one text")
    return str(msgspec.json.decode(fields["prompt"]))


def response_items(fields: Fields) -> msgspec.Raw:
    """A response's `input`, as an array."""
    given = fields["input"]
    return raw([{"role": "user", "content": given}]) if start_of(given).startswith(b'"') else given


async def tokenize(text: str, ask: Ask) -> list[int]:
    """With the /tokenize route of vLLM and SGLang."""
    return list((await ask(b"/tokenize", {"prompt": text, "add_special_tokens": False}))["tokens"])


def picked(fields: Fields, names: Collection[str]) -> Fields:
    return {name: fields[name] for name in names if name in fields}
