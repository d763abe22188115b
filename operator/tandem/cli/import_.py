"""`tandem import`: prints InferenceServices, and lists on standard error what they leave out."""

import argparse
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Final

from tandem.cli.files import documents, manifests, output
from tandem.cli.files.documents import Problem
from tandem.cli.files.manifests import Finding
from tandem.importing import convert
from tandem.importing.convert import Imported
from tandem.importing.draft import CannotImport

_KIND: Final = re.compile(r"""(?m)^[-\s]{0,40}kind:|"kind"\s{0,40}:""")


def configure(parser: argparse.ArgumentParser) -> None:
    manifests.add_files(parser, "manifests, or a command line as it is typed; - for standard input")


def run(args: argparse.Namespace) -> int:
    results = [each for file in args.files for each in _read(file)]
    services = [each.manifest for each in results if isinstance(each, Imported)]
    findings = [each for each in results if isinstance(each, Finding)]
    if not services and all(each.severity != "error" for each in findings):
        fix = "give a resource of KServe, a Deployment or an engine's command line"
        findings.append(Finding(None, None, None, "error", None, "found nothing to import", fix))
    output.print_yaml(services)
    sys.stdout.flush()
    manifests.report(findings)
    return int(any(each.severity == "error" for each in findings))


def _read(file: str) -> Iterator[Imported | Finding]:
    data = documents.read_bytes(file)
    text = data if isinstance(data, Problem) else documents.decode(data, file)
    if isinstance(text, Problem):
        yield Finding.of(text)
    elif not _KIND.search(text):
        yield from _converted(file, None, partial(convert.from_text, text))
    else:
        for each in documents.parse(text.encode(), file):
            if isinstance(each, Problem):
                yield Finding.of(each)
            elif isinstance(each.value, dict):
                yield from _converted(file, each.line_of(), partial(convert.from_object, each.value))


def _converted(file: str, line: int | None, read: Callable[[], Imported | None]) -> list[Imported | Finding]:
    try:
        imported = read()
    except CannotImport as error:
        return [Finding(file, line, None, "error", None, str(error), None)]
    if imported is None:
        return [Finding(file, line, None, "note", None, "passing over an object that runs no engine", None)]
    name = imported.manifest["metadata"]["name"]
    return [imported, *(Finding(file, line, name, "note", None, note, None) for note in imported.notes)]
