"""Reading Kubernetes objects, which are plain dicts here."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, Final, NamedTuple

from tandem.api import names

Object = dict[str, Any]

OWNER_ANNOTATION: Final = "tandem.dev/owner"
LAST_APPLIED: Final = "kubectl.kubernetes.io/last-applied-configuration"


class Key(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


def key_of(obj: Object) -> Key:
    return Key(obj["metadata"]["namespace"], obj["metadata"]["name"])


def name_of(obj: Object) -> str:
    return str(obj["metadata"]["name"])


def identity(obj: Object) -> tuple[str, str]:
    return obj["kind"], name_of(obj)


def title(obj: Object) -> str:
    return " ".join(identity(obj))


def label(obj: Object, key: str) -> str:
    return str((obj["metadata"].get("labels") or {}).get(key, ""))


def role_of(obj: Object) -> str:
    return label(obj, names.ROLE_LABEL)


def revision_of(obj: Object) -> str:
    return label(obj, names.REVISION_LABEL)


def node_of(pod: Object) -> str:
    return str(pod["spec"].get("nodeName") or "")


def annotations(obj: Object) -> dict[str, str]:
    return obj["metadata"].get("annotations") or {}


def status_of(obj: Object) -> Object:
    return obj.get("status") or {}


def is_observed(obj: Object) -> bool:
    """Whether its status describes its latest spec."""
    return bool(status_of(obj).get("observedGeneration") == obj["metadata"]["generation"])


def condition(obj: Object, kind: str) -> Object:
    """The condition of this type, or an empty dict."""
    return next((entry for entry in status_of(obj).get("conditions") or () if entry["type"] == kind), {})


def instant(timestamp: str | None) -> float:
    """Seconds since the epoch; 0 for a time that is not stated."""
    return datetime.fromisoformat(timestamp).timestamp() if timestamp else 0.0


def is_deleting(obj: Object) -> bool:
    return bool(obj["metadata"].get("deletionTimestamp"))


def is_ready(pod: Object) -> bool:
    return condition(pod, "Ready").get("status") == "True" and not is_deleting(pod)


def unfinished(pods: Iterable[Object]) -> list[Object]:
    """Pods by name, less the evicted and completed ones, which linger though they hold nothing."""
    kept = (pod for pod in pods if status_of(pod).get("phase") not in ("Failed", "Succeeded"))
    return sorted(kept, key=name_of)


def controller_of(obj: Object) -> Object:
    """The reference to the object's controller, or an empty dict."""
    return next((ref for ref in obj["metadata"].get("ownerReferences") or () if ref.get("controller")), {})


def owns(service: Object, obj: Object) -> bool:
    """Also a child with no owner that an operator made for a service of this name, which is adopted."""
    if owner := controller_of(obj):
        return bool(owner["uid"] == service["metadata"]["uid"])
    made_for = annotations(obj).get(OWNER_ANNOTATION)
    own_label = names.OWNER_LABELS[service.get("kind", names.KIND)]
    is_namesake = bool(made_for) and label(obj, own_label) == name_of(service)
    return is_namesake or made_for == service["metadata"]["uid"]
