"""A JSON Schema of the resource, for editors and for tools such as kubeconform."""

from tandem.api import names
from tandem.api.crd import Schema, schema_of
from tandem.api.spec import Spec


def schema() -> Schema:
    texts = {"type": ["object", "null"], "additionalProperties": {"type": ["string", "null"]}}
    name = {"type": "string", "maxLength": names.MAX_NAME, "pattern": names.NAME_PATTERN}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": names.KIND,
        "description": "A language model served by Tandem. `tandem validate` checks more than this can.",
        "type": "object",
        "required": ["apiVersion", "kind", "metadata", "spec"],
        "additionalProperties": False,
        "properties": {
            "apiVersion": {"const": names.API_VERSION},
            "kind": {"const": names.KIND},
            "metadata": {
                "type": "object",
                "required": ["name"],
                "properties": {"name": name, "labels": texts, "annotations": texts},
            },
            "spec": _standard(schema_of(Spec)),
            "status": {"description": "Written by the operator.", "type": ["object", "null"]},
        },
    }


def _standard(node: Schema, optional: bool = False) -> Schema:
    """Without Kubernetes's extensions. An optional field may be null, as for the API server."""
    out = {key: value for key, value in node.items() if not key.startswith("x-")}
    if node.get("x-kubernetes-int-or-string"):
        out["type"] = ["integer", "string"]
    if "const" in out:
        out["enum"] = [out.pop("const")]
    if optional and "type" in out:
        out["type"] = [*(out["type"] if isinstance(out["type"], list) else [out["type"]]), "null"]
    if optional and "enum" in out:
        out["enum"] = [*out["enum"], None]
    if "properties" in out:
        required = out.get("required", ())
        out["properties"] = {
            key: _standard(each, key not in required) for key, each in out["properties"].items()
        }
    if "items" in out:
        out["items"] = _standard(out["items"])
    if isinstance(out.get("additionalProperties"), dict):
        out["additionalProperties"] = _standard(out["additionalProperties"], optional=True)
    return out
