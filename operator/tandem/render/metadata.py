"""Names and labels of children. `kube.ownership` adds the owner reference."""

from collections.abc import Mapping

from tandem.api import names
from tandem.api.service import Service
from tandem.kube.objects import Object


def selector(service: Service, role: str) -> dict[str, str]:
    return {names.OWNER_LABELS[service.kind]: service.name, names.ROLE_LABEL: role}


def labels(service: Service, role: str | None = None) -> dict[str, str]:
    common = {
        "app.kubernetes.io/name": service.kind.lower(),
        "app.kubernetes.io/instance": service.name,
        names.MANAGED_BY: names.MANAGER,
        names.OWNER_LABELS[service.kind]: service.name,
    }
    return common | ({"app.kubernetes.io/component": role, names.ROLE_LABEL: role} if role else {})


def child(service: Service, name: str, own_labels: Mapping[str, str] | None = None) -> Object:
    return {"name": name, "namespace": service.namespace, "labels": dict(own_labels or labels(service))}
