"""The kinds of object that Tandem reads or writes, and where the API server keeps them."""

from dataclasses import dataclass
from typing import Final
from urllib.parse import quote


@dataclass(frozen=True)
class Kind:
    api_version: str
    name: str
    plural: str
    # The status with which a cluster may deny the kind, and which the operator then does without.
    absent_on: int | None = None

    def path(self, namespace: str | None = None, name: str | None = None) -> str:
        parts = ["/apis" if "/" in self.api_version else "/api", self.api_version]
        if namespace is not None:
            parts += ["namespaces", quote(namespace, safe="")]
        parts.append(self.plural)
        if name is not None:
            parts.append(quote(name, safe=""))
        return "/".join(parts)


INFERENCE_SERVICE: Final = Kind("serving.tandem.dev/v1alpha1", "InferenceService", "inferenceservices")
INFERENCE_ENDPOINT: Final = Kind(
    INFERENCE_SERVICE.api_version, "InferenceEndpoint", "inferenceendpoints", absent_on=404
)
POD: Final = Kind("v1", "Pod", "pods")
NODE: Final = Kind("v1", "Node", "nodes", absent_on=403)
EVENT: Final = Kind("v1", "Event", "events")
LEASE: Final = Kind("coordination.k8s.io/v1", "Lease", "leases")

# What a service may own, in the order of applying, so that what a pod needs exists before it starts.
CHILDREN: Final = {
    kind.name: kind
    for kind in (
        Kind("v1", "ConfigMap", "configmaps"),
        Kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies"),
        Kind("v1", "Service", "services"),
        Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets"),
        Kind("apps/v1", "ControllerRevision", "controllerrevisions"),
        Kind("apps/v1", "Deployment", "deployments"),
        Kind("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups", absent_on=404),
        Kind("apps/v1", "StatefulSet", "statefulsets"),
        Kind("gateway.networking.k8s.io/v1", "HTTPRoute", "httproutes", absent_on=404),
        Kind("monitoring.coreos.com/v1", "PodMonitor", "podmonitors", absent_on=404),
    )
}
