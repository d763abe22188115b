"""Checks a pod template's keys and types offline, since the CRD leaves it schemaless."""

import re
from collections.abc import Iterator
from typing import Final

from tandem.api.faults import NOT_A_BOOLEAN, NOT_A_LIST, NOT_A_MAPPING, NOT_A_STRING, NOT_AN_INTEGER, Fault
from tandem.api.parse import label_faults, suggest
from tandem.api.pod_fields import fields_of
from tandem.units import QUANTITY

_SCALARS: Final = {
    "str": ((str,), *NOT_A_STRING),
    "int": ((int,), *NOT_AN_INTEGER),
    "bool": ((bool,), *NOT_A_BOOLEAN),
    "port": ((int, str), "must be a number or a name", "write one such as 8000"),
}


def faults(template: dict[str, object], path: str) -> Iterator[Fault]:
    """Of a patch: nulls and $directives pass, and nothing is required."""
    if isinstance(metadata := template.get("metadata"), dict):
        yield from label_faults(metadata, f"{path}.metadata")
    yield from _faults(template.get("spec"), "PodSpec", f"{path}.spec")


def _faults(value: object, kind: str, path: str) -> Iterator[Fault]:
    """`kind` is a scalar's or a model's name, after [] for a list of them or {} for a mapping to them."""
    if value is None or kind == "any":
        return
    if kind in _SCALARS:
        types, reason, fix = _SCALARS[kind]
        if type(value) not in types:
            yield Fault(path, reason, fix)
    elif kind == "quantity":
        if not (type(value) in (int, float) or (isinstance(value, str) and re.fullmatch(QUANTITY, value))):
            yield Fault(path, "is not a quantity", "write one such as 2, 500m or 16Gi")
    elif kind.startswith("[]"):
        if not isinstance(value, list):
            yield Fault(path, *NOT_A_LIST)
            return
        for index, item in enumerate(value):
            yield from _faults(item, kind[2:], f"{path}[{index}]")
    elif not isinstance(value, dict):
        yield Fault(path, *NOT_A_MAPPING)
    else:
        fields = dict.fromkeys(value, kind[2:]) if kind.startswith("{}") else fields_of(kind)
        for key, item in value.items():
            if key.startswith("$"):
                continue
            if key in fields:
                yield from _faults(item, fields[key], f"{path}.{key}")
            else:
                yield Fault(f"{path}.{key}", f"is not a field of a {kind}", suggest(key, list(fields)))
