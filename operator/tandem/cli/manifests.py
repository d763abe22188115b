"""Reads and checks the InferenceServices in the files that `validate` and `render` are given."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import yaml

from tandem.api import names
from tandem.api.service import Service
from tandem.render.check import check

MAX_BYTES: Final = 8 << 20
MAX_VALUES: Final = 500_000  # in one document, with its aliases written out
_SUFFIXES: Final = (".yaml", ".yml", ".json")


class Unreadable(Exception):
    pass


class _Loader(yaml.SafeLoader):
    """Reads as kubectl does: keys and dates are strings. The C loader would crash on deep nesting."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        return {key if isinstance(key, str) else str(key).lower(): value for key, value in mapping.items()}

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise Unreadable(f"line {line}: the key {key.value} is stated twice; keep one")
                seen.add(key.value)
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        pending = [node]
        for _ in range(MAX_VALUES):
            if not pending:
                return super().construct_document(node)
            each = pending.pop()
            if isinstance(each, yaml.MappingNode):
                pending += [value for _, value in each.value]
            elif isinstance(each, yaml.SequenceNode):
                pending += each.value
            if len(pending) > MAX_VALUES:
                break
        raise Unreadable(f"a document has more than {MAX_VALUES} values, counting its aliases")


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


@dataclass(frozen=True)
class Loaded:
    services: list[tuple[str, Service]]  # each with its file
    valid: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-f",
        "--filename",
        dest="files",
        metavar="FILE",
        action="append",
        required=True,
        help="a YAML or JSON file, a folder of them, or - for standard input; may be repeated",
    )


def load(sources: Sequence[str], namespace: str | None = None) -> Loaded:
    """Prints every finding to standard error. `namespace` is for services that state none."""
    services, valid = [], True
    for file in _files(sources):
        try:
            documents = list(_documents(file))
        except Unreadable as error:
            _say(f"{file}: error: {error}")
            valid = False
            continue
        for document in documents:
            if _is_another_kind(document):
                _say(f"{file}: note: passing over a {document['kind']} of {document['apiVersion']}")
                continue
            metadata = document.get("metadata") if isinstance(document, dict) else None
            if namespace and isinstance(metadata, dict) and not metadata.get("namespace"):
                metadata["namespace"] = namespace
            checked = check(document)
            where = (
                f"{file}: {metadata['name']}" if isinstance(metadata, dict) and "name" in metadata else file
            )
            for fault in (*checked.errors, *checked.warnings):
                _say(f"{where}: {fault.severity}: {fault}")
            if checked.service:
                services.append((file, checked.service))
            else:
                valid = False
    if valid and not services:
        _say(f"error: found no {names.KIND} of {names.API_VERSION} in {', '.join(sources)}")
    return Loaded(services, valid and bool(services))


def _files(sources: Sequence[str]) -> Iterator[str]:
    for source in sources:
        try:
            inside = sorted(Path(source).iterdir()) if source != "-" else None
        except OSError:
            inside = None  # a file, or an error that reading it will report
        yield from [source] if inside is None else (str(path) for path in inside if path.suffix in _SUFFIXES)


def _documents(file: str) -> Iterator[Any]:
    try:
        with sys.stdin.buffer if file == "-" else Path(file).open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise Unreadable(f"is larger than {MAX_BYTES >> 20} MiB")
        documents = _parse(data)
    except OSError as error:
        raise Unreadable(error.strerror or str(error)) from error
    except RecursionError as error:
        raise Unreadable("is nested too deeply") from error
    except (yaml.YAMLError, ValueError, LookupError) as error:  # the last two from tags such as !!int
        raise Unreadable(f"is not valid YAML: {' '.join(str(error).split())}") from error
    for document in documents:
        is_list = isinstance(document, dict) and document.get("kind") in ("List", f"{names.KIND}List")
        if is_list and isinstance(document.get("items"), list):
            yield from document["items"]
        elif document is not None:
            yield document


def _parse(data: bytes) -> list[Any]:
    try:
        return [json.loads(data)]  # YAML takes neither JSON's tabs nor its surrogate pairs
    except ValueError:
        return list(yaml.load_all(data, _Loader))


def _is_another_kind(document: Any) -> bool:
    if not (isinstance(document, dict) and document.get("kind")):
        return False
    version = document.get("apiVersion")
    return isinstance(version, str) and "tandem" not in version


def _say(line: str) -> None:
    print(line, file=sys.stderr)
