"""The host memory and /dev/shm that one vLLM pod needs."""

from typing import Final

from tandem.api.names import Role
from tandem.api.service import Service
from tandem.engines.host import PROCESS_MEMORY_PER_GPU, SHARED_MEMORY_PER_GPU
from tandem.engines.vllm.kv_config import tier_is_in_shared_memory
from tandem.units import amount

# A count of blocks says nothing of their size. This limit takes no memory until it is used.
_SHARED_PER_BLOCK: Final = 64 << 20


def tier_bytes(service: Service, role: Role) -> int:
    """One pod's part of the CPU tier. Every pod that a data-parallel rank spans maps all of that rank's."""
    offload, shape = service.offload(role), service.pool(role).parallelism
    if offload is None or offload.cpu is None:
        return 0
    return int(amount(offload.cpu)) // min(shape.data, shape.nodes)


def tier_is_pinned(service: Service, role: Role) -> bool:
    """Whether it is made of PyTorch's pinned tensors, each of which is rounded up to a power of two."""
    offload, vendor = service.offload(role), service.vendor(role)
    if offload is None or offload.disk or vendor == "none":
        return False
    return vendor == "amd" or not tier_is_in_shared_memory(service, role)


def shared_memory(service: Service, role: Role) -> int:
    size = SHARED_MEMORY_PER_GPU * service.pool(role).parallelism.gpus_per_pod
    if (offload := service.offload(role)) and tier_is_in_shared_memory(service, role):
        size += tier_bytes(service, role) or (offload.blocks or 0) * _SHARED_PER_BLOCK
    return size


def request(service: Service, role: Role) -> int | None:
    """None for a pod with nothing large to cover."""
    pool, tier = service.pool(role), tier_bytes(service, role)
    gpus = pool.parallelism.gpus_per_pod
    if not tier and gpus == 1 and pool.shared_memory is None:
        return None
    if pool.shared_memory is None:
        return recommended_limit(service, role)
    beside = _tier_at_most(service, role) if tier_is_pinned(service, role) else 0
    return max(int(amount(pool.shared_memory)) + beside, tier) + PROCESS_MEMORY_PER_GPU * gpus


def recommended_limit(service: Service, role: Role) -> int:
    """What a pod should be allowed: the tier, the other files in /dev/shm, and the processes."""
    gpus = service.pool(role).parallelism.gpus_per_pod
    return _tier_at_most(service, role) + (SHARED_MEMORY_PER_GPU + PROCESS_MEMORY_PER_GPU) * gpus


def _tier_at_most(service: Service, role: Role) -> int:
    return tier_bytes(service, role) * (2 if tier_is_pinned(service, role) else 1)
