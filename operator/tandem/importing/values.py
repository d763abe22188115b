"""A flag as it was written, and the ways to read its values. Each raises ValueError for what it cannot."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

from tandem.engines.flags import is_negated
from tandem.importing.draft import Draft

_SCALES: Final = {"": 1, "k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20}


@dataclass
class Flag:
    name: str  # in its usual spelling, with any `.key`
    words: list[str]

    @property
    def values(self) -> list[str]:
        _, equals, attached = self.words[0].partition("=")
        return [attached] * bool(equals) + self.words[1:]


Rule = Callable[[Draft, str, Flag], None]  # is given the pool's role too


def to(path: str, read: Callable[[Flag], object]) -> Rule:
    return lambda draft, role, flag: draft.put(path.replace("POOL", role), read(flag))


def text(flag: Flag) -> str:
    (value,) = flag.values
    return value


def count(flag: Flag) -> int:
    if not (size := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmM]?)", text(flag))):
        raise ValueError
    return int(float(size[1]) * _SCALES[size[2]])


def degree(flag: Flag) -> int | None:
    return None if count(flag) == 1 else count(flag)


def fraction(flag: Flag) -> float:
    return float(text(flag))


def switch(flag: Flag) -> bool:
    return not is_negated(flag.words[0], flag.name) and flag.values not in (["false"], ["False"])


def mapping(flag: Flag) -> dict[str, Any]:
    if not isinstance(value := json.loads(text(flag)), dict):
        raise ValueError
    return value


def uri(location: str) -> str:
    if "://" in location:
        return location
    is_path = location.startswith(("/", ".", "~")) or location.count("/") > 1 or location.endswith(".gguf")
    return f"file:///{location.lstrip('.~/')}" if is_path else f"hf://{location}"


def model(draft: Draft, _: str, flag: Flag) -> None:
    draft.put("model.uri", uri(text(flag)))


def served_names(draft: Draft, _: str, flag: Flag) -> None:
    name, *aliases = (each for value in flag.values for each in value.split(","))
    draft.put("model.name", name)
    draft.put("model.aliases", aliases)


def adapters(draft: Draft, _: str, flag: Flag) -> None:
    def adapter(value: str) -> dict[str, str]:
        if value.startswith("{"):
            stated = json.loads(value)
            return {"name": stated["name"], "uri": uri(stated["path"])}
        name, location = value.split("=", 1)
        return {"name": name, "uri": uri(location)}

    draft.put("model.adapters", [adapter(value) for value in flag.values])
