"""From an object as JSON to a Service, or to every fault in its shape."""

import contextlib
import copy
import difflib
import json
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, reduce
from typing import Any, Final, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from tandem.api import crd, names
from tandem.api.base import DNS_LABEL, KEY_NAME, QUALIFIED_NAME
from tandem.api.faults import NOT_A_BOOLEAN, NOT_A_LIST, NOT_A_MAPPING, NOT_A_STRING, NOT_AN_INTEGER, Fault
from tandem.api.pod_fields import path_in_template
from tandem.api.service import Service
from tandem.api.spec import Spec

_TOP_LEVEL: Final = ("apiVersion", "kind", "metadata", "spec", "status")
_TIME: Final = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[-+]\d\d:\d\d)"
_OWNER: Final = ("apiVersion", "kind", "name", "uid")
_METADATA_VALUES: Final[dict[str, tuple[Callable[[Any], object], str]]] = {
    "finalizers": (
        lambda value: isinstance(value, list) and all(_matches(QUALIFIED_NAME, each) for each in value),
        "a list of names such as example.com/name",
    ),
    "ownerReferences": (
        lambda value: (
            isinstance(value, list)
            and all(_matches(".+", _mapping(each).get(key)) for each in value for key in _OWNER)
        ),
        f"a list of owners, each with {', '.join(_OWNER)}",
    ),
    "managedFields": (lambda value: isinstance(value, list), "a list"),
    **dict.fromkeys(
        ("generateName", "uid", "resourceVersion", "selfLink"),
        (lambda value: isinstance(value, str), "a string"),
    ),
    **dict.fromkeys(
        ("generation", "deletionGracePeriodSeconds"), (lambda value: type(value) is int, "a whole number")
    ),
    **dict.fromkeys(
        ("creationTimestamp", "deletionTimestamp"),
        (lambda value: _matches(_TIME, value), "a time such as 2026-01-02T03:04:05Z"),
    ),
}
_METADATA: Final = ("name", "namespace", "labels", "annotations", *_METADATA_VALUES)
_MAX_FAULTS: Final = 200
_TYPES: Final = {
    "string_type": NOT_A_STRING,
    "int_type": NOT_AN_INTEGER,
    "float_type": ("must be a number", "write it without quotes"),
    "bool_type": NOT_A_BOOLEAN,
    "list_type": NOT_A_LIST,
    "dict_type": NOT_A_MAPPING,
    "model_type": NOT_A_MAPPING,
    "missing": ("is required", "add it"),
}
Location = Sequence[str | int]
_Part = TypeVar("_Part", bound=BaseModel)


def parse(raw: object) -> tuple[Service | None, list[Fault]]:
    """Where it can, this returns the service less its faulty fields, so that rules can check the rest."""
    if not isinstance(raw, dict):
        return None, [Fault("(document)", "is not a mapping", f"write an {names.KIND}")]
    metadata = _mapping(raw.get("metadata"))
    faults = [*_envelope(raw), *_metadata(metadata), *label_faults(metadata, "metadata")]
    spec, spec_faults = _spec(raw.get("spec"))
    faults += spec_faults
    if spec is None:
        return None, faults
    annotations = {k: v for k, v in _mapping(metadata.get("annotations")).items() if isinstance(v, str)}
    name, namespace, uid = (str(metadata.get(key) or "") for key in ("name", "namespace", "uid"))
    return Service(name, namespace or "default", spec, uid, annotations), faults


def parse_part(model: type[_Part], raw: object) -> tuple[_Part | None, list[Fault]]:
    """The `spec` of another kind."""
    try:
        return model.model_validate(_pruned(raw, _schema(model))), []
    except ValidationError as error:
        return None, [_fault(each, model) for each in error.errors()[:_MAX_FAULTS]]


def suggest(word: object, known: Sequence[str]) -> str:
    folded = {each.lower(): each for each in known}
    close = difflib.get_close_matches(str(word)[:100].lower(), folded, n=1)
    return f"did you mean {folded[close[0]]}?" if close else f"remove it, or use one of: {', '.join(known)}"


def label_faults(metadata: Mapping[str, Any], path: str) -> Iterator[Fault]:
    """What the API server would refuse in an object's labels and annotations."""
    for group in ("labels", "annotations"):
        if not isinstance(metadata.get(group), dict | None):
            yield Fault(f"{path}.{group}", *NOT_A_MAPPING)
        for key, value in _mapping(metadata.get(group)).items():
            here, name = f"{path}.{group}.{key}", str(key) if group == "labels" else str(key).lower()
            if len(name.rpartition("/")[0]) > 253 or not re.fullmatch(QUALIFIED_NAME, name[:320]):
                yield Fault(here, "is not a valid key", "write name or example.com/name")
            elif not isinstance(value, str | None):
                yield Fault(here, *NOT_A_STRING)
            elif group == "labels" and value and not re.fullmatch(KEY_NAME, value):
                fix = "use at most 63 letters, digits and -_. with a letter or digit at each end"
                yield Fault(here, f"{_show(value)} cannot be a label's value", fix)


def _matches(pattern: str, value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(pattern, value[:320]))


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _envelope(raw: Mapping[str, Any]) -> Iterator[Fault]:
    for key, wanted in (("apiVersion", names.API_VERSION), ("kind", names.KIND)):
        if raw.get(key) != wanted:
            yield Fault(key, f"is {_show(raw.get(key))}", f"write {wanted}")
    for key in raw:
        if key not in _TOP_LEVEL:
            yield Fault(str(key), "is not a known field", _elsewhere(key) or suggest(key, _TOP_LEVEL))
    if not isinstance(raw.get("status"), dict | None):
        yield Fault("status", "must be a mapping", "remove it: the operator writes it")


def _metadata(metadata: Mapping[str, Any]) -> Iterator[Fault]:
    name, namespace = metadata.get("name"), metadata.get("namespace")
    namespace = "default" if namespace in (None, "") else namespace
    if name is None:
        fix = "add it" + ("; kubectl apply cannot use generateName" if "generateName" in metadata else "")
        yield Fault("metadata.name", "is required", fix)
    elif not (
        isinstance(name, str) and len(name) <= names.MAX_NAME and re.fullmatch(names.NAME_PATTERN, name)
    ):
        fix = f"use at most {names.MAX_NAME} lower-case letters, digits and hyphens, starting with a letter"
        yield Fault("metadata.name", f"{_show(name)} cannot name a Service", fix)
    if not (isinstance(namespace, str) and re.fullmatch(DNS_LABEL, namespace)):
        fix = "use at most 63 lower-case letters, digits and hyphens"
        yield Fault("metadata.namespace", f"{_show(namespace)} cannot name a namespace", fix)
    for key in metadata:
        if key not in _METADATA:
            yield Fault(f"metadata.{key}", "is not a known field", suggest(key, _METADATA[:6]))
        elif metadata[key] is not None and key in _METADATA_VALUES:
            is_valid, wanted = _METADATA_VALUES[key]
            if not is_valid(metadata[key]):
                yield Fault(f"metadata.{key}", f"must be {wanted}", "correct it, or remove it")


def _spec(raw: object) -> tuple[Spec | None, list[Fault]]:
    if raw is None:
        return None, [Fault("spec", "is required", "add spec.model.uri")]
    raw = _pruned(raw, _schema())
    try:
        return Spec.model_validate(raw), []
    except ValidationError as error:
        details = error.errors()
    faults = [_fault(each) for each in details[:_MAX_FAULTS]]
    # With a wrong engine type, rules would speak of the wrong engine.
    if not any(each["loc"] in ((), ("engine",), ("engine", "type")) for each in details):
        with contextlib.suppress(ValidationError):
            return Spec.model_validate(_without(raw, details)), faults
    return None, faults


def _pruned(value: Any, schema: crd.Schema) -> Any:
    """Less the nulls that the API server drops. An unknown field stays, to be refused, even if it is null."""
    if isinstance(value, list):
        return [_pruned(item, schema.get("items", {})) for item in value] if "items" in schema else value
    others = schema.get("additionalProperties", True)
    if not isinstance(value, dict) or others is True:
        return value
    pruned = {}
    for key, item in value.items():
        inner = schema.get("properties", {}).get(key, others)
        if inner is False:
            pruned[key] = "" if item is None else item
        elif item is not None:
            pruned[key] = _pruned(item, inner)
    return pruned


def _without(raw: Any, details: Sequence[ErrorDetails]) -> Any:
    rest = copy.deepcopy(raw)
    for each in details:
        if _is_unquoted_word(each):  # dropping the list would hide the faults of its other words
            with contextlib.suppress(LookupError, TypeError):
                reduce(operator.getitem, each["loc"][:-1], rest)[each["loc"][-1]] = json.dumps(each["input"])
            continue
        location = each["loc"][:-1] if each["type"] == "missing" else each["loc"]
        holder = rest
        for index, key in enumerate(location):
            if not isinstance(holder, dict):
                break
            if index == len(location) - 1 or isinstance(holder.get(key), list):
                holder.pop(key, None)
            holder = holder.get(key)
    if isinstance(model := rest.get("model"), dict):
        model.setdefault("uri", "hf://unknown/unknown")
    return rest


def _is_unquoted_word(error: ErrorDetails) -> bool:
    return error["loc"][-2:-1] == ("args",) and isinstance(error["input"], int | float)


def _fault(error: ErrorDetails, model: type[BaseModel] = Spec) -> Fault:
    location, kind, shown = error["loc"], error["type"], _show(error["input"])
    path = "spec" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    if path == "spec.model.name" and isinstance(error["input"], list):
        return Fault(path, "is one name only", "keep the first, and list the others in spec.model.aliases")
    if kind == "string_type" and isinstance(error["input"], list | dict):
        return Fault(path, "must be a string", "write one value, not a list or a mapping")
    if kind in _TYPES:
        return Fault(path, *_TYPES[kind])
    if kind == "extra_forbidden":
        known = list(_schema_at(location[:-1], model).get("properties", ()))
        near = difflib.get_close_matches(str(location[-1])[:100], known, n=1, cutoff=0.8)
        fix = None if near or model is not Spec else _misplaced(location)
        return Fault(path, "is not a known field", fix or suggest(location[-1], known))
    if kind == "value_error":
        return Fault(path, f"{shown} is not valid", str(error["ctx"]["error"]))
    if kind == "string_pattern_mismatch":
        about = _schema_at(location, model).get("description", "").rstrip(".")
        fix = f"write {about}" if location[-1] == "uri" else f"it must match {error['ctx']['pattern']}"
        return Fault(path, f"{shown} is not valid", fix)
    return Fault(path, f"{shown} is not valid", re.sub(r"^\w+ should", "it must", error["msg"]))


def _misplaced(location: Location) -> str | None:
    """Many such fields are a pod's or a container's, which only a podTemplate takes."""
    *parents, key = map(str, location)
    is_router, elsewhere = parents == [names.ROUTER], _elsewhere(key)
    inside = path_in_template(key, names.ROUTER if is_router else names.ENGINE)
    has_pods = is_router or parents in (["prefill"], ["decode"])
    if not inside or not (has_pods or parents in ([], ["engine"], ["gpu"], ["scheduling"])):
        return elsewhere
    # A typed field comes first, but none of those is the router's, or labels a pod.
    if elsewhere and not is_router and not (has_pods and inside.startswith("metadata")):
        return elsewhere
    return f"use spec.{f'{parents[0]}.' if has_pods else ''}podTemplate.{inside}"


def _elsewhere(key: object) -> str | None:
    """For a field that is spelled right but stands in the wrong place, often by its indentation."""
    level = {"spec": _schema()}
    while level:
        level = {
            f"{path}.{name}": child
            for path, node in level.items()
            for name, child in node.get("properties", {}).items()
        }
        if places := [path for path in level if path.rpartition(".")[2] == key]:
            return f"did you mean {' or '.join(places[:3])}?"
    return None


@cache
def _schema(model: type[BaseModel] = Spec) -> crd.Schema:
    return crd.schema_of(model)


def _schema_at(location: Location, model: type[BaseModel]) -> crd.Schema:
    node = _schema(model)
    for part in location:
        node = node.get("items", {}) if isinstance(part, int) else node.get("properties", {}).get(part, {})
    return node


def _show(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return text if len(text) <= 80 else f"{text[:77]}..."
