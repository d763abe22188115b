"""The CustomResourceDefinitions, generated from the models: `python -m tandem.api.crd [KIND]`."""

import sys
from collections.abc import Sequence
from typing import Any

import yaml
from pydantic import BaseModel

from tandem.api import names
from tandem.api.endpoint import EndpointSpec, EndpointStatus
from tandem.api.spec import Spec
from tandem.api.status import Status

Schema = dict[str, Any]
Column = tuple[str, str, str]  # a title, a type and a path


def schema_of(model: type[BaseModel]) -> Schema:
    """A model's JSON Schema, with references inlined and no nulls."""
    root = model.model_json_schema()
    definitions = root.pop("$defs", {})

    def inline(node: Schema) -> Schema:
        node = dict(node)
        if "anyOf" in node:
            (choice,) = (each for each in node.pop("anyOf") if each != {"type": "null"})
            return inline(choice | node)
        if "$ref" in node:
            name = node.pop("$ref").rpartition("/")[2]
            return inline(definitions[name] | node | {"x-kind": name})
        if "description" in node:
            node["description"] = " ".join(node["description"].split())
        if "properties" in node:
            node["properties"] = {key: inline(each) for key, each in node["properties"].items()}
        for key in ("items", "additionalProperties"):
            if isinstance(node.get(key), dict):
                node[key] = inline(node[key])
        return {key: value for key, value in node.items() if key != "title" and value is not None}

    return inline(root)


def _structural(node: Schema) -> Schema:
    """The dialect that the API server takes. Defaults only go into the text, so it stores what was stated."""
    node = {key: value for key, value in node.items() if key != "x-kind"}
    if "default" in node:
        default = node.pop("default")
        if default != "":
            text = str(default).lower() if isinstance(default, bool) else default
            node["description"] += f" Default: {text}."
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "exclusiveMinimum" in node:
        node |= {"minimum": node["exclusiveMinimum"], "exclusiveMinimum": True}
    if "properties" in node:
        node["properties"] = {key: _structural(each) for key, each in node["properties"].items()}
    if "items" in node:
        node["items"] = _structural(node["items"])
    others = node.pop("additionalProperties", False)
    if others is True:
        node["x-kubernetes-preserve-unknown-fields"] = True
    elif others:
        node["additionalProperties"] = _structural(others)
    return node


def _resource_schema(about: str, spec: Schema, status: Schema) -> Schema:
    # Without a status, kstatus would take a new object for a ready one.
    status["default"] = {"observedGeneration": -1}
    name = {"type": "string", "maxLength": names.MAX_NAME, "pattern": names.NAME_PATTERN}
    return {
        "type": "object",
        "description": about,
        **({} if "default" in spec else {"required": ["spec"]}),
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object", "properties": {"name": name}},
            "spec": {"description": "What to serve, and how."} | spec,
            "status": {"description": "What the operator last saw."} | status,
        },
    }


def _condition(kind: str, key: str = "status") -> str:
    return f'.status.conditions[?(@.type=="{kind}")].{key}'


def _columns(own: Sequence[Column], wide: Sequence[Column]) -> list[Schema]:
    shown = [
        ("Ready", "string", _condition("Ready")),
        ("Reason", "string", _condition("Ready", "reason")),
        *own,
        ("URL", "string", ".status.url"),
        ("Age", "date", ".metadata.creationTimestamp"),
    ]
    return [
        {"name": name, "type": kind, "jsonPath": path, "priority": priority}
        for priority, columns in enumerate(
            (shown, [*wide, ("Message", "string", _condition("Ready", "message"))])
        )
        for name, kind, path in columns
    ]


def definition() -> Schema:
    spec, status = _structural(schema_of(Spec)), _structural(schema_of(Status))
    # Reading the scale subresource fails while its field is absent, and an HPA starts by reading it.
    spec["properties"]["decode"]["default"] = {}
    spec["properties"]["decode"]["properties"]["replicas"]["default"] = 1
    scale = {
        "specReplicasPath": ".spec.decode.replicas",
        "statusReplicasPath": ".status.decode.replicas",
        "labelSelectorPath": ".status.decode.selector",
    }
    pools = [("Prefill", "integer", ".status.prefill.ready"), ("Decode", "integer", ".status.decode.ready")]
    wide = [
        ("Available", "string", _condition("Available")),
        ("KVTransfer", "string", _condition("KVTransfer")),
        ("Model", "string", ".spec.model.uri"),
        ("Version", "string", ".status.engineVersion"),
    ]
    about = "A language model served by Tandem, from one pool or from prefill and decode pools."
    version = {
        "subresources": {"status": {}, "scale": scale},
        "additionalPrinterColumns": _columns(pools, wide),
        "schema": {"openAPIV3Schema": _resource_schema(about, spec, status)},
    }
    return _definition(names.KIND, names.PLURAL, names.SHORT_NAME, version)


def endpoint_definition() -> Schema:
    spec, status = _structural(schema_of(EndpointSpec)), _structural(schema_of(EndpointStatus))
    spec["default"] = {}
    about = "One address for the models of many InferenceServices."
    version = {
        "subresources": {"status": {}},
        "additionalPrinterColumns": _columns([("Services", "integer", ".status.services")], ()),
        "schema": {"openAPIV3Schema": _resource_schema(about, spec, status)},
    }
    return _definition(names.ENDPOINT_KIND, names.ENDPOINT_PLURAL, names.ENDPOINT_SHORT_NAME, version)


def _definition(kind: str, plural: str, short_name: str, version: Schema) -> Schema:
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{names.GROUP}"},
        "spec": {
            "group": names.GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": kind,
                "listKind": f"{kind}List",
                "plural": plural,
                "singular": kind.lower(),
                "shortNames": [short_name],
            },
            "versions": [{"name": names.VERSION, "served": True, "storage": True} | version],
        },
    }


class _NoAliases(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def text(kind: str = names.KIND) -> str:
    chosen = {names.KIND: definition, names.ENDPOINT_KIND: endpoint_definition}[kind]
    body = yaml.dump(chosen(), Dumper=_NoAliases, sort_keys=False, width=1000)
    return f"# Generated by `python -m tandem.api.crd`. Edit the models, not this file.\n{body}"


if __name__ == "__main__":
    sys.stdout.write(text(*sys.argv[1:2]))
