"""Whether a child must be applied again.

Comparing values cannot tell: the API server adds defaults and rewrites quantities, and admission may rewrite
more. Two other signs are exact. An annotation holds the hash of what was last applied, which shows a change
on our side. And whoever changes or removes a field takes it out of our entry in `managedFields`, which shows
a change on theirs.
"""

import hashlib
import json
from typing import Any, Final

from tandem.api import names
from tandem.api.service import Service
from tandem.kube.objects import OWNER_ANNOTATION, Object, annotations

FIELD_MANAGER: Final = "tandem"
HASH_ANNOTATION: Final = "tandem.dev/applied"

_UNTRACKED: Final = ("name", "namespace")


def with_owner_and_hash(child: Object, service: Service) -> Object:
    """The child as it is applied: owned by the service, and carrying its own hash."""
    owner = {
        "apiVersion": names.API_VERSION,
        "kind": service.kind,
        "name": service.name,
        "uid": service.uid,
        "controller": True,
    }
    # The hash must not differ from the first release's, or an upgrade would apply every child again.
    hashed = child | {"metadata": child["metadata"] | {"ownerReferences": [owner]}}
    digest = hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()[:16]
    metadata = {
        "namespace": service.namespace,
        # So that a foreground deletion of the service waits for its pods.
        "ownerReferences": [owner | {"blockOwnerDeletion": True}],
        "annotations": {**annotations(child), OWNER_ANNOTATION: service.uid, HASH_ANNOTATION: digest},
    }
    return child | {"metadata": child["metadata"] | metadata}


def outdated(wanted: Object, live: Object) -> bool:
    return annotations(live).get(HASH_ANNOTATION) != annotations(wanted)[HASH_ANNOTATION]


def needs_apply(wanted: Object, live: Object) -> bool:
    if outdated(wanted, live) or any(_is_by_hand(entry) for entry in _others(live)):
        return True
    tracked = {key: value for key, value in wanted.items() if key not in ("apiVersion", "kind", "status")}
    tracked["metadata"] = {key: value for key, value in wanted["metadata"].items() if key not in _UNTRACKED}
    ours = _our_entry(live)
    return not (ours and ours.get("fieldsV1") and _owns(ours["fieldsV1"], tracked))


def takeover(live: Object, *, everyone: bool = False) -> Object | None:
    """A merge patch that makes ours the fields that others added, so that the next apply removes them.

    Other controllers' additions stay unless `everyone` is set, since they would only put them back.
    """
    ours = _our_entry(live)
    taken = [entry for entry in _others(live) if everyone or _is_by_hand(entry)]
    if not taken:
        return None
    blank = {"manager": FIELD_MANAGER, "operation": "Apply", "apiVersion": live["apiVersion"]}
    merged = ours or {**blank, "fieldsType": "FieldsV1", "fieldsV1": {}}
    entries = []
    for entry in live["metadata"]["managedFields"]:
        if entry in taken:
            merged = merged | {"fieldsV1": _union(merged["fieldsV1"], _content(entry))}
            if "f:metadata" in entry["fieldsV1"]:
                entries.append(entry | {"fieldsV1": {"f:metadata": entry["fieldsV1"]["f:metadata"]}})
        elif entry is not ours:
            entries.append(entry)
    return {
        "metadata": {
            "resourceVersion": live["metadata"]["resourceVersion"],
            "managedFields": [merged, *entries],
            # The object would otherwise look intact, should the operator stop before it applies.
            "annotations": {HASH_ANNOTATION: None},
        }
    }


def _entries(live: Object) -> list[Object]:
    return live["metadata"].get("managedFields") or []


def _our_entry(live: Object) -> Object | None:
    return next(
        (e for e in _entries(live) if (e.get("manager"), e.get("operation")) == (FIELD_MANAGER, "Apply")),
        None,
    )


def _others(live: Object) -> list[Object]:
    # Undoing `kubectl rollout restart` would restart the pods a second time.
    ours = _our_entry(live)
    return [
        e for e in _entries(live) if e is not ours and e.get("manager") != "kubectl-rollout" and _content(e)
    ]


def _is_by_hand(entry: Object) -> bool:
    return str(entry.get("manager", "")).startswith("kubectl")


def _content(entry: Object) -> Object:
    """An entry's fields, less labels, annotations and status, which anyone may add."""
    fields = entry.get("fieldsV1") or {}
    return {key: value for key, value in fields.items() if key not in ("f:metadata", "f:status")}


def _union(first: Object, second: Object) -> Object:
    return first | {key: _union(first.get(key, {}), value) for key, value in second.items()}


def _owns(fields: Object, value: Any) -> bool:
    if not fields:  # a leaf: a scalar, or a list or map that is replaced as a whole
        return True
    if isinstance(value, dict):
        return all(
            _owns(fields[f"f:{key}"], item) if f"f:{key}" in fields else item in (None, [], {})
            for key, item in value.items()
        )
    if isinstance(value, list):
        return all(any(_names(key, item) and _owns(fields[key], item) for key in fields) for item in value)
    return True


def _names(key: str, item: Any) -> bool:
    """Whether a key of `managedFields` stands for this item of a list."""
    if key.startswith("k:") and isinstance(item, dict):
        # A part of the key may be a default, such as a port's protocol.
        return all(item.get(name, value) == value for name, value in json.loads(key[2:]).items())
    return key.startswith("v:") and bool(json.loads(key[2:]) == item)
