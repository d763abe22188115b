"""The names and labels of the resource and of all that is made from it. Running pods depend on them."""

import hashlib
from typing import Final, Literal

GROUP: Final = "serving.tandem.dev"
VERSION: Final = "v1alpha1"
API_VERSION: Final = f"{GROUP}/{VERSION}"
KIND: Final = "InferenceService"
PLURAL: Final = "inferenceservices"
SHORT_NAME: Final = "tdm"
ENDPOINT_KIND: Final = "InferenceEndpoint"
ENDPOINT_PLURAL: Final = "inferenceendpoints"
ENDPOINT_SHORT_NAME: Final = "tdme"

Role = Literal["prefill", "decode"]
ROLES: Final[tuple[Role, ...]] = ("prefill", "decode")

MANAGED_BY: Final = "app.kubernetes.io/managed-by"
MANAGER: Final = "tandem"
MANAGED: Final = f"{MANAGED_BY}={MANAGER}"
SERVICE_LABEL: Final = "tandem.dev/service"
ENDPOINT_LABEL: Final = "tandem.dev/endpoint"
OWNER_LABELS: Final = {KIND: SERVICE_LABEL, ENDPOINT_KIND: ENDPOINT_LABEL}
ROLE_LABEL: Final = "tandem.dev/role"
REVISION_LABEL: Final = "tandem.dev/revision"
KV_KEY_LABEL: Final = "tandem.dev/kv-key"
MEMBER_LABEL: Final = "tandem.dev/member"  # on engine pods
REPLICA_LABEL: Final = "tandem.dev/replica"  # on the objects of a replica on several nodes
# A StatefulSet numbers its pods in this label. A replica of one pod carries it too, so that one selector
# finds the pods that take requests.
RANK_LABEL: Final = "apps.kubernetes.io/pod-index"
LEADER: Final = {MEMBER_LABEL: "true", RANK_LABEL: "0"}

RESTART_ANNOTATION: Final = "tandem.dev/restart"
SETTINGS_ANNOTATION: Final = "tandem.dev/settings"  # on pods
PROMOTE_ANNOTATION: Final = "tandem.dev/promote"

ENGINE: Final = "engine"
SIDECAR: Final = "sidecar"
ROUTER: Final = "router"
DOWNLOAD: Final = "tandem-download"
CHECK_BUCKET: Final = "tandem-check-bucket"
CHECK_IMAGE: Final = "tandem-check-image"

MAX_NAME: Final = 55  # so that NAME-prefill and NAME-members are DNS labels
NAME_PATTERN: Final = "^[a-z]([-a-z0-9]*[a-z0-9])?$"
_MAX_WORKLOAD: Final = 46  # a pod's name adds 17 characters, and is cut at 63


def is_own_label(key: str) -> bool:
    return key in (MANAGED_BY, RANK_LABEL) or key.startswith("tandem.dev/")


def router(name: str) -> str:
    return f"{name}-router"


def members(name: str) -> str:
    return f"{name}-members"


def settings(name: str) -> str:
    return f"{name}-settings"


def history(name: str) -> str:
    return f"{name}-history"


def network_policy(name: str) -> str:
    return f"{name}-engines"


def pool_service(name: str, role: str) -> str:
    return f"{name}-{role}"


def workload(name: str, role: str, revision: str) -> str:
    """NAME-POOL-REVISION. A long NAME is cut and given a hash, so pods' names keep the rest."""
    suffix = f"-{role}-{revision}"
    available = _MAX_WORKLOAD - len(suffix)
    if len(name) > available:
        digest = hashlib.sha256(name.encode()).hexdigest()[:6]
        name = f"{name[: available - 7].rstrip('-')}-{digest}"
    return name + suffix


def replica(workload_name: str, index: int) -> str:
    """The StatefulSet, Service and PodGroup of one replica on several nodes."""
    return f"{workload_name}-{index}"


def host(service: str, namespace: str) -> str:
    return f"{service}.{namespace}.svc"


def url(name: str, namespace: str, port: int) -> str:
    return f"http://{host(name, namespace)}:{port}"


def selector(name: str, role: str) -> str:
    return f"{SERVICE_LABEL}={name},{ROLE_LABEL}={role}"


def restart_annotation(role: Role) -> str:
    return f"{RESTART_ANNOTATION}-{role}"
