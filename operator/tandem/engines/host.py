"""What a PyTorch engine with one process per GPU needs of its pod: memory, and places to write."""

from collections.abc import Iterator
from typing import Final

from tandem.api.core import EnvVar
from tandem.api.faults import Fault, warning
from tandem.api.names import Role
from tandem.api.service import Service
from tandem.engines.interface import CACHE_MOUNT, HOME_MOUNT, Folder, cache_folder, hub_mirror, hub_token
from tandem.units import amount, quantity

SHARED_MEMORY_PER_GPU: Final = 1 << 30  # message queues and the collective library's buffers
PROCESS_MEMORY_PER_GPU: Final = 2 << 30
# Not in the shared cache: a model's code is copied with no lock.
MODULES_CACHE: Final = f"{HOME_MOUNT}/modules"
DISK_TIER_MOUNT: Final = "/var/lib/tandem/kv"
# Above the time for which a sidecar keeps an idle connection, so that the engine never closes one first.
KEEP_ALIVE_SECONDS: Final = 75


def folders(service: Service, role: Role) -> list[Folder]:
    offload = service.offload(role)
    tier = [Folder("kv", DISK_TIER_MOUNT, offload.disk, holds_kv=True)] if offload and offload.disk else []
    return [Folder("home", HOME_MOUNT), cache_folder(service), *tier]


def shares_its_cache(service: Service) -> bool:
    """A shared claim is only for downloads, which are written under a lock. The rest goes to HOME."""
    return bool(service.spec.model.cache and service.spec.model.cache.claim_name)


def env(service: Service, **more: object) -> list[EnvVar]:
    """Lets the engine download and compile under any user ID. A value of None in `more` sets nothing."""
    values = {
        "HOME": HOME_MOUNT,
        "USER": "engine",  # PyTorch asks for the user's name, which an arbitrary user ID does not have
        "HF_HOME": f"{CACHE_MOUNT}/huggingface",
        "HF_MODULES_CACHE": MODULES_CACHE,
        **more,
    }
    plain = [EnvVar(name=name, value=str(value)) for name, value in values.items() if value is not None]
    return [*hub_token(service), *hub_mirror(service), *plain]


def tier_per_gpu(service: Service, role: Role) -> int:
    """Bytes. Each GPU's process pins a CPU tier of its own."""
    offload = service.offload(role)
    return int(amount(offload.cpu or 0)) // service.pool(role).parallelism.gpus if offload else 0


def shared_memory(service: Service, role: Role) -> str:
    return quantity(SHARED_MEMORY_PER_GPU * service.gpu_count(role))


def memory(service: Service, role: Role) -> str | None:
    """The request. None for a pod with nothing large to cover."""
    pool, gpus, tier = service.pool(role), service.gpu_count(role), _tier_per_pod(service, role)
    if not tier and gpus == 1 and pool.shared_memory is None:
        return None
    shared = int(amount(pool.shared_memory or shared_memory(service, role)))
    return quantity(tier + shared + PROCESS_MEMORY_PER_GPU * gpus)


def the_tier_fits(service: Service, reserve: int = 0) -> Iterator[Fault]:
    """`reserve` is what the engine wants to see free beside the tier."""
    for role in service.roles:
        tier, resources = _tier_per_pod(service, role), service.pool(role).resources
        limit, request = resources.limits.get("memory"), resources.requests.get("memory")
        if tier and limit is not None and amount(limit) <= tier + reserve:
            spare = f", with the {quantity(reserve)} that the engine keeps free," if reserve else ""
            reason = f"{quantity(tier)} per pod{spare} leaves nothing of {role}'s memory limit of {limit}"
            fix = f"lower it, or raise spec.{role}.resources.limits.memory"
            yield Fault(service.offload_path(role, "cpu"), reason, fix)
        elif tier and request is not None and amount(request) <= tier:
            reason = f"{request} is no more than the pod's CPU tier, so the node may evict the pod"
            yield warning(f"spec.{role}.resources.requests.memory", reason, "remove it, and it is derived")


def no_gpu_is_idle(service: Service) -> Iterator[Fault]:
    for role in service.roles:
        count, used = service.gpu_count(role), service.pool(role).parallelism.gpus_per_pod
        if count > used:
            reason = f"is {count}, and {role}'s parallelism uses {used} per pod"
            yield warning(service.gpu_path(role, "count"), reason, f"set spec.{role}.parallelism instead")


def _tier_per_pod(service: Service, role: Role) -> int:
    return tier_per_gpu(service, role) * service.pool(role).parallelism.gpus_per_pod
