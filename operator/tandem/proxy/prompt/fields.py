"""The fields of a request that the router reads, as the client wrote them."""

from typing import TypedDict

import msgspec
from msgspec import Raw

from tandem.engines.bounded_json import MAX_ITEMS, SMALL_BYTES, first_items
from tandem.engines.fields import start_of

_ABSENT = Raw()


class _Common(msgspec.Struct, gc=False):
    model: Raw = _ABSENT
    cache_salt: Raw = _ABSENT
    lora: Raw = _ABSENT
    tools: Raw = _ABSENT
    system: Raw = _ABSENT
    instructions: Raw = _ABSENT
    prompt: Raw = _ABSENT
    text_input: Raw = _ABSENT
    input: Raw = _ABSENT
    stream: Raw = _ABSENT
    stream_options: Raw = _ABSENT
    previous_response_id: Raw = _ABSENT
    max_completion_tokens: Raw = _ABSENT
    max_tokens: Raw = _ABSENT
    max_output_tokens: Raw = _ABSENT


class _AnyObject(TypedDict):
    pass


class PromptFields(_Common, gc=False):
    messages: list[Raw] | str | float | bool | _AnyObject | None = None  # the engine refuses all but a list


class _LargePromptFields(_Common, gc=False):
    messages: Raw = _ABSENT


class _Message(msgspec.Struct, gc=False):
    role: Raw = _ABSENT


_read_small = msgspec.json.Decoder(PromptFields).decode
_read_large = msgspec.json.Decoder(_LargePromptFields).decode
_read_message = msgspec.json.Decoder(_Message).decode


def read_fields(body: bytearray) -> PromptFields:
    """`messages` holds the first `MAX_ITEMS` at most."""
    if len(body) <= SMALL_BYTES:
        fields = _read_small(body)
        if isinstance(fields.messages, list):
            del fields.messages[MAX_ITEMS:]
        return fields
    large = _read_large(body)
    messages = first_items(large.messages) if start_of(large.messages).startswith(b"[") else None
    common = {name: getattr(large, name) for name in _Common.__struct_fields__}
    return PromptFields(messages=messages, **common)


def read_role(message: Raw) -> bytes:
    """As JSON."""
    return start_of(_read_message(message).role)
