"""What `tandem status` shows of an InferenceEndpoint."""

from tandem.api import names
from tandem.api.status import ConditionType
from tandem.cli.table import page, table
from tandem.kube.client import Cluster
from tandem.kube.kinds import INFERENCE_ENDPOINT
from tandem.kube.objects import Key, Object, condition, status_of


async def read_endpoint(cluster: Cluster, key: Key) -> Object | None:
    endpoint = await cluster.get(INFERENCE_ENDPOINT.path(*key))
    if endpoint is None:
        return None
    status, ready = status_of(endpoint), condition(endpoint, ConditionType.READY)
    problems = ready.get("message", "").splitlines() if ready.get("status") == "False" else []
    if status.get("observedGeneration") != endpoint["metadata"]["generation"]:
        problems.insert(0, "the operator has not seen this spec yet; if that lasts, check that it runs")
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
