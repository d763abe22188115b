"""The host memory and /dev/shm that one vLLM pod needs."""

from typing import Final

from tandem.api.names import Role
from tandem.api.service import Service
from tandem.api.units import amount
from tandem.engines.vllm.connectors import tier_is_in_shared_memory

SHARED_A_GPU: Final = 1 << 30  # message queues and the collective library's buffers
PROCESS_A_GPU: Final = 2 << 30
# A count of blocks says nothing of their size. This limit takes no memory until it is used.
_SHARED_A_BLOCK: Final = 64 << 20


def tier_bytes(service: Service, role: Role) -> int:
    """One pod's part of the CPU tier. Every pod that a data-parallel rank spans maps all of that rank's."""
    offload, shape = service.offload(role), service.pool(role).parallelism
    if offload is None or offload.cpu is None:
        return 0
    return int(amount(offload.cpu)) // min(shape.data, shape.nodes)


def shared_memory(service: Service, role: Role) -> int:
    size = SHARED_A_GPU * service.pool(role).parallelism.gpus_a_pod
    if (offload := service.offload(role)) and tier_is_in_shared_memory(service, role):
        size += tier_bytes(service, role) or (offload.blocks or 0) * _SHARED_A_BLOCK
    return size


def request(service: Service, role: Role) -> int | None:
    """None for a pod with nothing large to cover."""
    pool, tier = service.pool(role), tier_bytes(service, role)
    gpus = pool.parallelism.gpus_a_pod
    if not tier and gpus == 1 and pool.shared_memory is None:
        return None
    size = tier + SHARED_A_GPU * gpus
    if pool.shared_memory is not None:
        size = int(amount(pool.shared_memory)) + (0 if tier_is_in_shared_memory(service, role) else tier)
    return size + PROCESS_A_GPU * gpus
