"""What a bug report may hold of a cluster's objects and logs: no credential, and no text of a request."""

import json
import re
from collections.abc import Iterator
from typing import Any, Final

from tandem.kube.objects import LAST_APPLIED

REDACTED: Final = "REDACTED"
_CREDENTIAL: Final = re.compile(r"(?i)(token|secret|passw(or)?d|credentials?|[-_a-z]key|auth\w*)$")
_IN_TEXT: Final = re.compile(
    r"(?i)(?<=://)(?P<user>[^/@\s]{1,256})(?=@)"
    r"""|(?:token|secret|passw(?:or)?d|[-_]key|bearer)\\?["']?[=: ] ?\\?["']?(?P<value>[^\s"',\\]{6,})"""
)
_LEFT_OUT: Final = ("managedFields", LAST_APPLIED)
_SHORTEST_CREDENTIAL: Final = 8
_PLAIN_SETTING: Final = re.compile(r"(?i)[-\d.]{0,7}|true|false|debug|info|warn(ing)?")


class Redactor:
    """Remembers what it takes out of objects, and takes that out of all text too."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def object(self, value: Any, key: str = "") -> Any:
        if isinstance(value, list):
            before = ["", *map(str, value)] if key in ("args", "command") else [""] * len(value)
            flags = [word if word.startswith("-") and "=" not in word else "" for word in before]
            return [self.object(item, flag or f"{key}[]") for flag, item in zip(flags, value, strict=False)]
        if isinstance(value, dict):
            # A container's last message is the end of its log.
            left_out = (*_LEFT_OUT, "message") if key == "terminated" else _LEFT_OUT
            inner = {
                name: f"env.{name}" if key == "env[]" else name for name in value if name not in left_out
            }
            return {name: self.object(value[name], as_key) for name, as_key in inner.items()}
        if not isinstance(value, str):
            return value
        if key == "env.value" and not _PLAIN_SETTING.fullmatch(value):
            return REDACTED if value.startswith("/") else self._take(value)  # a path is not sought elsewhere
        if _CREDENTIAL.search(key) and key != "topologyKey" and not value.startswith("-"):
            return self._take(value)
        return _IN_TEXT.sub(self._take_from, value) if key not in ("message", "note") else value

    def text(self, text: str) -> str:
        """Call it after `object` has seen every object."""
        for taken in sorted(self._taken, key=len, reverse=True):
            text = text.replace(json.dumps(taken)[1:-1], REDACTED).replace(taken, REDACTED)
        return text

    def _take(self, value: str) -> str:
        if len(value) >= _SHORTEST_CREDENTIAL:
            self._taken.add(value)
        return REDACTED

    def _take_from(self, found: re.Match[str]) -> str:
        value = found["user"] or found["value"]
        return found[0].removesuffix(value) + self._take(value)


def own_log_lines(log: str) -> Iterator[str]:
    """Of a router's or sidecar's log. A line about one request may quote the engine, and so the request."""
    for line in log.splitlines():
        try:
            entry = json.loads(line)
        except ValueError:
            continue
        if isinstance(entry, dict):
            if message := str(entry.get("message", "")).partition("\n")[0]:
                entry["message"] = message.partition(":")[0] if message.startswith("request ") else message
            yield json.dumps(entry)
