"""vLLM's --kv-transfer-config and --kv-events-config: the hand-off, offload, and further connectors."""

from typing import Final

from tandem.api.names import Role
from tandem.api.service import Service
from tandem.api.topology import Offload
from tandem.engines.host import DISK_TIER_MOUNT
from tandem.engines.vllm import chain, connectors
from tandem.engines.vllm.chain import Config, connector_config
from tandem.engines.vllm.release import release
from tandem.units import amount

TIERING_SPEC: Final = "TieringOffloadingSpec"
ASCEND_BLOCK_SIZE: Final = 128
ASCEND_NATIVE_OFFLOAD: Final = (0, 27)  # vllm-ascend moved its spec, which has taken bytes since
ASCEND_SIMPLE_OFFLOAD: Final = (0, 21)  # from here until then, its spec imports modules that vLLM has dropped


def transfer_config(service: Service, role: Role) -> Config | None:
    transfer, connector, offload = service.transfer, connectors.of(service), service.offload(role)
    caches = [*([_offloading(service, role, offload)] if offload else []), *chain.stated(service)]
    if transfer is None or connector is None:
        return chain.chained(caches, "kv_both")
    hand_off = chain.with_settings_lifted(connector.config(service, role, transfer), service)
    # vllm-ascend tunes its kernels by the outer role.
    kv_role = hand_off[chain.ROLE] if service.vendor(role) == "ascend" else "kv_both"
    # The hand-off comes first, since only its load frees prefill's blocks.
    config = chain.chained([hand_off, *caches], kv_role) or hand_off
    # Recomputing would hide a broken path from the sidecar, which falls back by itself.
    return config | ({chain.FAILURE_POLICY: "fail"} if role == "decode" else {})


def events_config(service: Service) -> Config | None:
    events = service.spec.kv.events
    if not events.enabled:
        return None
    # Only an endpoint with a star binds.
    endpoint = f"tcp://*:{events.port}"
    return {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": endpoint, "topic": events.topic}


def tier_is_simple(service: Service, role: Role) -> bool:
    """Whether it is a SimpleCPUOffloadConnector, which takes a size in bytes and little else."""
    offload = service.offload(role)
    return (
        offload is not None
        and service.vendor(role) == "ascend"
        and ASCEND_SIMPLE_OFFLOAD <= release(service) < ASCEND_NATIVE_OFFLOAD
        and "spec_module_path" not in offload.extra
    )


def tier_is_in_shared_memory(service: Service, role: Role) -> bool:
    offload = service.offload(role)
    return offload is not None and (release(service) >= (0, 27) or offload.disk is not None)


def tier_cleanup_command(service: Service, role: Role) -> list[str]:
    """A killed engine can leave its tier's file in /dev/shm, where the next run's would not fit beside it."""
    offload = service.offload(role)
    unlinked_at_once = release(service) >= (0, 33) and not (offload and offload.disk)
    if unlinked_at_once or not tier_is_in_shared_memory(service, role):
        return []
    return ["find", "/dev/shm", "-maxdepth", "1", "-name", "vllm_offload_*", "-delete"]


def _offloading(service: Service, role: Role, offload: Offload) -> Config:
    ranks = service.pool(role).parallelism.data  # each builds a tier of its own
    derived: Config = {}
    if offload.cpu is not None:
        derived["cpu_bytes_to_use"] = int(amount(offload.cpu)) // ranks
    if tier_is_simple(service, role):
        return connector_config("SimpleCPUOffloadConnector", "kv_both", derived, offload.extra)
    if offload.cpu is None and offload.blocks:
        derived["num_cpu_blocks"] = max(offload.blocks // ranks, 1)
    if service.vendor(role) == "ascend":
        native = release(service) >= ASCEND_NATIVE_OFFLOAD
        package = "distributed.kv_transfer.kv_pool.kv_offload.native" if native else "kv_offload"
        derived |= {"spec_name": "NPUOffloadingSpec", "spec_module_path": f"vllm_ascend.{package}.npu"}
        if "blocks_per_chunk" not in offload.extra:
            derived["block_size"] = ASCEND_BLOCK_SIZE
    if offload.block_size:
        derived["block_size"] = offload.block_size
    if offload.disk:
        tiers = [{"type": "fs", "root_dir": DISK_TIER_MOUNT}]
        derived |= {"spec_name": TIERING_SPEC, "secondary_tiers": tiers}
    return connector_config("OffloadingConnector", "kv_both", derived, offload.extra)
