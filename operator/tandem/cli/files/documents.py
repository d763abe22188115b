"""Reads manifests as kubectl does: files, folders and standard input, in YAML or JSON."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Final

from yaml import MappingNode, SequenceNode
from yaml.reader import Reader

from tandem.cli.files import syntax
from tandem.cli.files.syntax import MAX_BYTES, MAX_VALUES, FileSize, Malformed, OverLimit

MAX_DOCUMENTS: Final = 10_000
STDIN: Final = "-"
_SUFFIXES: Final = (".yaml", ".yml", ".json")
_SEPARATOR: Final = re.compile(r"^---(.*)\n?", re.MULTILINE)
_JSON_STRING_OR_NAN: Final = re.compile(
    r'(?P<string>"(?:[^"\\]++|\\.)*+")(?=(?P<colon>\s*+:)?)|NaN|-?Infinity'
)


@dataclass(frozen=True)
class Document:
    file: str
    value: Any  # as JSON would hold it
    node: Any  # PyYAML's, which counts lines from `first_line`
    first_line: int

    def line_of(self, path: str = "") -> int:
        """The line of a path such as spec.args[2] or env[name=A], or of as much of it as was stated."""
        return self.first_line + _offset_of(self.node, f".{path[:2000]}" if path else "", self.node)

    def duplicates(self) -> Iterator[tuple[str, int]]:
        """The path and line of each key that its mapping already had."""
        for path, key in _duplicates(self.node, ""):
            yield path.removeprefix("."), self.first_line + key.start_mark.line


@dataclass(frozen=True)
class Problem:
    """Something that is wrong with a file's text, whatever it describes."""

    file: str
    line: int | None
    reason: str
    fix: str
    fatal: bool = True  # the file, or one document of it, was not read


def read(sources: Sequence[str], recursive: bool = False) -> Iterator[Document | Problem]:
    """Every document that is not empty, with lists unpacked. It never raises for what it is given."""
    for source in dict.fromkeys(sources):
        for file in _files(source, recursive):
            data = read_bytes(file)
            yield from [data] if isinstance(data, Problem) else parse(data, file)


def read_bytes(file: str) -> bytes | Problem:
    try:
        if file == STDIN:
            return sys.stdin.buffer.read(MAX_BYTES + 1) if sys.stdin else b""
        with Path(file).open("rb") as stream:
            return stream.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        return Problem(file, None, getattr(error, "strerror", None) or str(error), "check the path")


def decode(data: bytes, file: str) -> str | Problem:
    if len(data) > MAX_BYTES:
        return Problem(file, None, f"is larger than {MAX_BYTES >> 20} MiB", "split it")
    text: str = _Reader(data).buffer.removeprefix("\ufeff")
    if "\0" in text:
        return Problem(file, None, "is not text in UTF-8, or in UTF-16 with a BOM", "save it as UTF-8")
    return text


def parse(data: bytes, file: str) -> Iterator[Document | Problem]:
    if isinstance(text := decode(data, file), Problem):
        yield text
        return
    reader = _Reader(data)
    if reader.buffer.encode(reader.encoding) != data:
        line = text.count("\n", 0, text.find("\ufffd")) + 1
        name = reader.encoding[:6].upper()
        reason = f"has bytes that are not {name}, which kubectl replaces with U+FFFD"
        yield Problem(file, line, reason, "save it as UTF-8", fatal=False)
    yield from _documents(text, file)


class _Reader(Reader):
    """PyYAML's reader, but it replaces bytes that it cannot decode, as kubectl does."""

    encoding: str

    def update(self, length: int) -> None:
        self.buffer = self.raw_buffer.decode(self.encoding, "replace")


def _files(source: str, recursive: bool) -> list[str]:
    if source in (STDIN, ""):
        return [source]
    try:
        folder = Path(source)
        entries = list(folder.iterdir())
        inside = sorted(folder.rglob("*") if recursive else entries)
        return [str(path) for path in inside if path.suffix in _SUFFIXES and not path.is_dir()]
    except (OSError, ValueError):
        return [source]  # a file, or an error that reading it will report


def _documents(text: str, file: str) -> Iterator[Document | Problem]:
    # kubectl splits at each --- before it parses, so one broken document does not hide the next.
    objects = _json_objects(text)
    parts = map(_json_as_yaml, objects) if objects else re.split("(?m)^(?=---)", text, maxsplit=MAX_DOCUMENTS)
    size, line = FileSize(), 1
    for count, part in enumerate(parts):
        try:
            if count == MAX_DOCUMENTS:
                raise OverLimit(0, f"has more than {MAX_DOCUMENTS} documents", "split it")
            value, node = syntax.load(_without_separator(part), line, size)
            if value is not None:
                yield from _unpacked(Document(file, value, node, line))
        except Malformed as error:
            yield Problem(file, line + error.offset, error.reason, error.fix)
            if isinstance(error, OverLimit):
                return
        line += part.count("\n")


def _without_separator(part: str) -> str:
    if not (separator := _SEPARATOR.match(part)):
        return part
    if separator[1].strip()[:1] not in ("", "#"):
        raise Malformed(0, "kubectl takes only a comment after ---", "start a new line")
    return "\n" + part[separator.end() :].removeprefix("\ufeff")


def _json_objects(text: str) -> list[str]:
    """The objects, if the text is one JSON object or several in a row, as jq prints them."""
    objects: list[str] = []
    opening, end = re.compile(r"[ \t\r\n]*+(?=\{)"), 0
    while len(objects) <= MAX_DOCUMENTS and (space := opening.match(text, end)):
        try:
            end = json.JSONDecoder().raw_decode(text, space.end())[1]
        except (ValueError, RecursionError):
            return []  # it may still be YAML, whose parser also says where it breaks
        objects.append(text[space.start() : end])
    return objects if len(objects) > MAX_DOCUMENTS or not text[end:].strip(" \t\r\n") else []


def _json_as_yaml(text: str) -> str:
    """The same lines, in YAML. It has no surrogate pairs, and takes a long key only after a `?`."""

    def rewritten(token: re.Match[str]) -> str:
        if not token["string"]:
            return ".nan"
        value = re.sub("[\ud800-\udfff]", "\ufffd", json.loads(token["string"]))  # half a pair, as in kubectl
        escaped = value.encode("unicode_escape").decode().replace('"', '\\"')
        return f'? "{escaped}"' if token["colon"] else f'"{escaped}"'

    return _JSON_STRING_OR_NAN.sub(rewritten, re.sub("[\t\r]", " ", text), count=MAX_VALUES + 1)


def _unpacked(document: Document) -> Iterator[Document | Problem]:
    match document.value:
        case {"kind": str(kind), "items": list() | None as items} if kind.endswith("List"):
            for key in document.node.repeated:
                line = document.first_line + key.start_mark.line
                yield Problem(document.file, line, f"the list's {key.value} is stated twice", "keep one")
            nodes = next(child.value for key, child in document.node.value if key.value == "items")
            for index, item in enumerate(items or ()):
                yield from _unpacked(replace(document, value=item, node=nodes[index]))
        case _:
            yield document


def _offset_of(node: Any, path: str, nearest: Any) -> int:
    if isinstance(node, MappingNode):
        # A key may hold dots, so the longest one wins.
        for key, child in sorted(node.value, key=lambda pair: -len(pair[0].value)):
            if f"{path}.".startswith((f".{key.value}.", f".{key.value}[")):
                return _offset_of(child, path[len(key.value) + 1 :], key)
    elif isinstance(node, SequenceNode) and (step := re.match(r"\[(?:([0-9]+)|name=(.*?))\]", path)):
        for index, item in enumerate(node.value):
            fields = item.value if step[2] is not None and isinstance(item, MappingNode) else ()
            if str(index) == step[1] or ("name", step[2]) in [(key.value, to.value) for key, to in fields]:
                return _offset_of(item, path[step.end() :], item)
    return int(nearest.start_mark.line)


def _duplicates(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, MappingNode):
        yield from ((f"{path}.{key.value}", key) for key in node.repeated)  # type: ignore[attr-defined]
        for key, child in node.value:
            yield from _duplicates(child, f"{path}.{key.value}")
    elif isinstance(node, SequenceNode):
        for index, item in enumerate(node.value):
            yield from _duplicates(item, f"{path}[{index}]")
