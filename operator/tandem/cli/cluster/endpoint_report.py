"""What `tandem status` shows of an InferenceEndpoint."""

from tandem.api import names
from tandem.api.status import ConditionType
from tandem.cli.cluster.remote import NOT_OBSERVED
from tandem.cli.table import page, table
from tandem.kube.client import Cluster
from tandem.kube.kinds import INFERENCE_ENDPOINT
from tandem.kube.objects import Key, Object, condition, is_observed, status_of


async def read_endpoint(cluster: Cluster, key: Key) -> Object | None:
    endpoint = await cluster.get(INFERENCE_ENDPOINT.path(*key))
    if endpoint is None:
        return None
    status, ready = status_of(endpoint), condition(endpoint, ConditionType.READY)
    problems = ready.get("message", "").splitlines() if ready.get("status") == "False" else []
    if not is_observed(endpoint):
        problems.insert(0, NOT_OBSERVED)
    lists = {name: status.get(name, []) for name in ("conditions", "models", "conflicts", "warnings")}
    head = {
        "kind": names.ENDPOINT_KIND,
        "name": key.name,
        "namespace": key.namespace,
        "url": status.get("url"),
    }
    return head | lists | {"problems": problems}


def as_text(found: Object) -> str:
    head = "  ".join(filter(None, (f"{found['namespace']}/{found['name']}", found["kind"], found["url"])))
    rows = [(each["name"], each["service"]) for each in found["models"]]
    sections = [
        [head, *(f"  {each['type']:<12} {each['status']}" for each in found["conditions"])],
        table(("MODEL", "SERVICE"), rows) if rows else [],
    ]
    return page(sections, found["problems"], found["warnings"])
