"""Finds Tandem's resources among the documents that a command is given, and checks them."""

import argparse
import difflib
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, Literal

from pydantic import ValidationError

from tandem.api import names
from tandem.api.endpoint import Endpoint
from tandem.api.faults import Fault, warning
from tandem.api.service import Service
from tandem.api.status import Status
from tandem.cli.colour import coloured
from tandem.cli.files import documents
from tandem.cli.files.documents import Document, Problem
from tandem.cli.table import printable
from tandem.kube.objects import LAST_APPLIED
from tandem.validate.check import check
from tandem.validate.endpoint import check_endpoint

# `kubectl apply` keeps a copy of the object in an annotation, and this is the limit for those.
MAX_OBJECT_BYTES: Final = 256 << 10


@dataclass(frozen=True)
class Finding:
    """An error, warning or note, with the fields that `-o json` prints."""

    file: str | None
    line: int | None
    service: str | None
    severity: Literal["error", "warning", "note"]
    path: str | None
    reason: str
    fix: str | None

    @staticmethod
    def of(problem: Problem) -> "Finding":
        severity: Literal["error", "warning"] = "error" if problem.fatal else "warning"
        return Finding(problem.file, problem.line, None, severity, None, problem.reason, problem.fix)

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        text = ": ".join(filter(None, (place, self.service, self.severity, self.path, self.reason)))
        return printable([f"{text}; {self.fix}" if self.fix else text])


@dataclass(frozen=True)
class Manifest:
    """One InferenceService or InferenceEndpoint as it was written."""

    document: Document
    name: str | None
    service: Service | None  # None if it has errors
    draft: Service | None = None  # see Checked
    endpoint: Endpoint | None = None  # None if it is a service, or has errors

    @property
    def is_endpoint(self) -> bool:
        return bool(self.document.value.get("kind") == names.ENDPOINT_KIND)

    def finding(self, fault: Fault, line: int | None = None) -> Finding:
        line = line or self.document.line_of(fault.path)
        return Finding(
            self.document.file, line, self.name, fault.severity, fault.path, fault.reason, fault.fix
        )


@dataclass(frozen=True)
class Loaded:
    manifests: list[Manifest] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def valid(self) -> bool:
        return all(each.severity != "error" for each in self.findings)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files(parser, "YAML or JSON files, folders of them, or - for standard input; may be repeated")
    parser.add_argument("-R", "--recursive", action="store_true", help="also read the folders in a folder")


def add_files(parser: argparse.ArgumentParser, description: str) -> None:
    parser.add_argument(
        "-f",
        "--filename",
        dest="files",
        metavar="FILE",
        action="extend",
        nargs="+",
        required=True,
        help=description,
    )


def load(sources: Sequence[str], namespace: str | None = None, recursive: bool = False) -> Loaded:
    """Prints nothing, and never raises. `namespace` is for services that state none."""
    loaded, seen = Loaded(), set()
    for each in documents.read(sources, recursive):
        if isinstance(each, Problem):
            loaded.findings.append(Finding.of(each))
        elif other := _not_a_service(each):
            loaded.findings.append(other)
        else:
            manifest, findings = _checked(each, namespace)
            if named := manifest.service or (manifest.endpoint and manifest.endpoint.front):
                key = (each.file, named.namespace, manifest.name, named.kind)
                if key in seen:
                    reason = "is also an earlier service's in this file, which kubectl would overwrite"
                    findings.append(manifest.finding(warning("metadata.name", reason, "rename one")))
                seen.add(key)
            loaded.manifests.append(manifest)
            loaded.findings.extend(sorted(findings, key=lambda finding: finding.line or 0))
    if loaded.valid and not loaded.manifests:
        reason = f"found no {names.KIND} of {names.API_VERSION} in {', '.join(sources)}"
        loaded.findings.append(Finding(None, None, None, "error", None, reason, "check the paths"))
    return loaded


def report(findings: Iterable[Finding]) -> None:
    for finding in findings:
        print(coloured(str(finding), sys.stderr), file=sys.stderr)


def _not_a_service(document: Document) -> Finding | None:
    value, place = document.value, (document.file, document.line_of(), None)
    if not isinstance(value, dict):
        fix = "write one object a document, with --- between them, or a kind: List"
        return Finding(*place, "error", None, "the document is not a mapping", fix)
    kind, version = value.get("kind"), value.get("apiVersion")
    group = version.partition("/")[0][:100].lower() if isinstance(version, str) else ""
    # A typo in the group's name must not let a service go unchecked.
    if difflib.get_close_matches(group, [names.GROUP, "tandem.dev"], cutoff=0.85):
        return None
    if kind in (names.KIND, names.ENDPOINT_KIND) and ("." not in group or "tandem" in group):
        return None
    if Path(document.file).stem == "kustomization":
        return Finding(*place, "note", None, "passing over a kustomization", "check what kustomize builds")
    if not (group and kind and isinstance(kind, str)):
        fix = "add them, or leave this file out"
        return Finding(*place, "error", None, "is no Kubernetes object: it needs apiVersion and kind", fix)
    # Two objects with no --- between them read as one, and the first would go unchecked.
    for key, line in document.duplicates():
        if key in ("apiVersion", "kind"):
            return Finding(
                document.file, line, None, "error", key, "is stated twice", "put --- between objects"
            )
    return Finding(*place, "note", None, f"passing over {kind[:100]} of {str(version)[:100]}", None)


def _checked(document: Document, namespace: str | None) -> tuple[Manifest, list[Finding]]:
    raw = document.value
    metadata = raw["metadata"] if isinstance(raw.get("metadata"), dict) else {}
    name = metadata["name"][:100] if isinstance(metadata.get("name"), str) else None
    refused = Manifest(document, name, None)
    if _applied_bytes(raw, metadata) > MAX_OBJECT_BYTES:
        reason = f"is larger than the {MAX_OBJECT_BYTES >> 10} KiB that kubectl apply takes"
        return refused, [refused.finding(Fault("spec", reason, "move long text into a ConfigMap"))]
    if namespace and metadata and not metadata.get("namespace"):
        raw = raw | {"metadata": metadata | {"namespace": namespace}}
    duplicates = list(_duplicate_keys(refused))
    if refused.is_endpoint:
        endpoint, own = check_endpoint(raw)
        valid = None if duplicates else endpoint
        return Manifest(document, name, None, endpoint=valid), [*duplicates, *map(refused.finding, own)]
    checked = check(raw)
    faults = (*checked.errors, *checked.warnings, *_empty_pool(raw), *_status_faults(raw))
    findings = [*duplicates, *map(refused.finding, faults)]
    return Manifest(document, name, None if duplicates else checked.service, checked.draft), findings


def _applied_bytes(raw: dict[str, Any], metadata: dict[str, Any]) -> int:
    """What the annotations would hold: the user's own, and kubectl's copy of the object."""
    stated = metadata.get("annotations")
    own = (
        {key: text for key, text in stated.items() if key != LAST_APPLIED} if isinstance(stated, dict) else {}
    )
    copy = raw | {"metadata": metadata | {"annotations": own}}
    return len(json.dumps([own, copy], separators=(",", ":"), ensure_ascii=False).encode(errors="replace"))


def _empty_pool(raw: dict[str, Any]) -> Iterator[Fault]:
    """Only the file shows this: the API server drops a null before the operator sees it."""
    if isinstance(spec := raw.get("spec"), dict) and spec.get("prefill", {}) is None:
        reason = "is empty, which means no prefill pool"
        yield warning(
            "spec.prefill", reason, "write prefill: {} for one with the defaults, or remove the line"
        )


def _status_faults(raw: dict[str, Any]) -> Iterator[Fault]:
    """Only a warning, since a newer operator may have written the field, and its CRD takes it."""
    try:
        Status.model_validate(raw.get("status") or {})
    except ValidationError as error:
        unknown = [each["loc"] for each in error.errors() if each["type"] == "extra_forbidden"]
        if unknown:
            reason = f"has the unknown field {unknown[0][-1]}, which the API server refuses"
        elif loc := error.errors()[0]["loc"]:
            reason = f"has a value of the wrong type for {loc[-1]}, which the API server refuses"
        else:
            return  # not a mapping, which `check` reports
        yield warning("status", reason, "remove status: the operator writes it")


def _duplicate_keys(manifest: Manifest) -> Iterator[Finding]:
    for path, line in manifest.document.duplicates():
        fix = "put --- between objects" if path in ("apiVersion", "kind") else "keep one, or join the two"
        yield manifest.finding(Fault(path, "is stated twice, and kubectl would drop the first", fix), line)
