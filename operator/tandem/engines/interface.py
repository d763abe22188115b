"""What the control plane asks of an engine. Nothing outside `engines/` knows which one it is."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tandem.api.core import EnvSource, EnvVar, FieldSelector, KeySelector
from tandem.api.names import Role
from tandem.api.rules import Rule
from tandem.api.service import Service
from tandem.api.spec import Pool, Vendor
from tandem.api.units import amount
from tandem.engines.flags import Flags
from tandem.state import ENGINE_PORT

FILES_MOUNT = "/etc/tandem/engine"


@dataclass(frozen=True)
class Launch:
    """How one pool's engine is started. Strings are plain text: rendering escapes them."""

    command: Sequence[str]  # empty: the image's entrypoint
    args: Sequence[str]
    env: Sequence[EnvVar] = ()  # the user's variables win over these
    files: Mapping[str, str] = field(default_factory=dict)  # name to content, in FILES_MOUNT
    host: str = "127.0.0.1"  # where the sidecar finds the engine
    port: int = ENGINE_PORT
    max_sequences: int | None = None  # where it is known before the engine starts
    shared_memory: str | None = None  # what /dev/shm needs if the pool states nothing


@dataclass(frozen=True)
class Engine:
    title: str
    default_version: str
    version_pattern: str  # its first group is the version as status shows it
    image: Callable[[str, Vendor], str]  # the makers' image for a version
    launch: Callable[[Service, Role], Launch]
    flags: Flags
    rules: Sequence[Rule]


def pod_ip(name: str) -> EnvVar:
    source = EnvSource.model_construct(field_ref=FieldSelector.model_construct(field_path="status.podIP"))
    return EnvVar.model_construct(name=name, value_from=source)


def hub_token(service: Service) -> list[EnvVar]:
    secret = service.spec.model.token_secret
    if secret is None:
        return []
    source = EnvSource.model_construct(secret_key_ref=KeySelector(name=secret.name, key=secret.key))
    return [EnvVar.model_construct(name="HF_TOKEN", value_from=source)]


def cpu_threads(pool: Pool) -> int | None:
    """Engines count the node's cores, and more threads than the CPU limit allows only throttle each other."""
    limit = pool.resources.limits.get("cpu")
    return None if limit is None else max(1, math.floor(amount(limit)))
