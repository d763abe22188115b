"""Reading a client's JSON without making a Python object for each of a million elements.

A small text is decoded directly. A large one goes through a slower decoder that stops at a limit.
"""

from itertools import count
from typing import Any, Final

import msgspec
from msgspec import Raw

SMALL_BYTES: Final = 256 << 10
MAX_FIELDS: Final = 1024
MAX_ITEMS: Final = 4096

Text = bytes | bytearray | Raw

_read_object: Final = msgspec.json.Decoder(dict[str, Raw]).decode
_read_array: Final = msgspec.json.Decoder(list[Raw]).decode
# msgspec skips the items of an array that such a struct has no field for.
_FirstItems: Final[Any] = msgspec.defstruct(
    "_FirstItems", [(f"item{at}", Raw, None) for at in range(MAX_ITEMS)], array_like=True, gc=False
)


class TooManyFields(Exception):
    def __init__(self) -> None:
        super().__init__(f"An object in the body has more than {MAX_FIELDS} fields.")


class _Name(str):
    """A type that msgspec does not know, so that it calls us for each key."""


def read_object(text: Text) -> dict[str, Raw]:
    """An object's fields, with their values unread."""
    if len(text) <= SMALL_BYTES:
        fields = _read_object(text)
        if len(fields) > MAX_FIELDS:
            raise TooManyFields
        return fields
    seen = count(1)

    def counted(_: type, name: str) -> _Name:
        if next(seen) > MAX_FIELDS:
            raise TooManyFields
        return _Name(name)

    named = msgspec.json.decode(text, type=dict[_Name, Raw], dec_hook=counted)
    return {str(name): value for name, value in named.items()}


def first_items(text: Text) -> list[Raw]:
    """Up to `MAX_ITEMS` of an array's items, unread."""
    if len(text) <= SMALL_BYTES:
        return _read_array(text)[:MAX_ITEMS]
    items = msgspec.structs.astuple(msgspec.json.decode(text, type=_FirstItems))
    return [item for item in items if item is not None]
