"""Objects by key, held as JSON. As dicts they would take ten times the memory."""

from collections.abc import Iterator, MutableMapping

import msgspec

from tandem.kube.objects import Key, Object


class PackedObjects(MutableMapping[Key, Object]):
    """Each read gives a copy."""

    def __init__(self) -> None:
        self._json: dict[Key, bytes] = {}

    def __getitem__(self, key: Key) -> Object:
        return msgspec.json.decode(self._json[key], type=Object)

    def __setitem__(self, key: Key, value: Object) -> None:
        self._json[key] = msgspec.json.encode(value)

    def __delitem__(self, key: Key) -> None:
        del self._json[key]

    def __contains__(self, key: object) -> bool:
        return key in self._json

    def __iter__(self) -> Iterator[Key]:
        return iter(self._json)

    def __len__(self) -> int:
        return len(self._json)
