"""What `tandem status` shows with no name: a line for each service and endpoint, from their status alone."""

from tandem.api import names
from tandem.api.status import ConditionType
from tandem.cli.table import printable, table
from tandem.kube.client import Cluster, ClusterError
from tandem.kube.kinds import INFERENCE_ENDPOINT, INFERENCE_SERVICE
from tandem.kube.objects import Object, condition, is_observed, name_of, status_of


async def read_all(cluster: Cluster, namespace: str | None) -> Object:
    """None is every namespace."""
    rows = []
    for kind in (INFERENCE_SERVICE, INFERENCE_ENDPOINT):
        try:
            pages = cluster.pages(kind.path(namespace), {})
            rows += [_row(kind.name, each) async for page in pages for each in page["items"]]
        except ClusterError as error:
            if kind is INFERENCE_SERVICE and error.status == 404:
                raise ClusterError("Tandem is not installed in this cluster", 404) from None
            if kind is INFERENCE_SERVICE or error.status not in (403, 404):  # endpoints are optional
                raise
    return {"namespace": namespace, "items": sorted(rows, key=lambda row: (row["namespace"], row["name"]))}


def as_text(found: Object) -> str:
    if not found["items"]:
        where = f"namespace {found['namespace']}; -A lists all" if found["namespace"] else "any namespace"
        return f"No InferenceService in {where}"
    rows = [
        (
            each["name"] if found["namespace"] else f"{each['namespace']}/{each['name']}",
            each["ready"],
            *(_counts(each["pools"].get(role)) for role in names.ROLES),
            each["reason"],
            each["model"] or each["kind"],
        )
        for each in found["items"]
    ]
    return printable(table(("NAME", "READY", "PREFILL", "DECODE", "REASON", "MODEL"), rows))


def _row(kind: str, resource: Object) -> Object:
    status, ready = status_of(resource), condition(resource, ConditionType.READY)
    if not is_observed(resource):
        ready = {"reason": "NotObserved"}
    pools = {role: status[role] for role in names.ROLES if role in status}
    return {
        "kind": kind,
        "name": name_of(resource),
        "namespace": resource["metadata"]["namespace"],
        "model": resource.get("spec", {}).get("model", {}).get("uri"),
        "url": status.get("url"),
        "ready": ready.get("status", "Unknown"),
        "reason": None if ready.get("status") == "True" else ready.get("reason"),
        "pools": {
            role: {"ready": p.get("ready", 0), "wanted": p.get("desired", 0)} for role, p in pools.items()
        },
    }


def _counts(pool: Object | None) -> str | None:
    return f"{pool['ready']}/{pool['wanted']}" if pool else None
