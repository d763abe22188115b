"""Rules for the CPU and disk tiers."""

from collections.abc import Iterator
from typing import Final

from tandem.api.faults import Fault, warning
from tandem.api.service import Service
from tandem.engines.vllm import kv_config, memory
from tandem.engines.vllm.flags import prefix_caching
from tandem.engines.vllm.release import release
from tandem.units import amount, quantity

_DERIVED_KEYS: Final = {"cpu_bytes_to_use": "cpu", "num_cpu_blocks": "blocks", "block_size": "blockSize"}


def offload_is_sized_in_the_engines_unit(service: Service) -> Iterator[Fault]:
    version = release(service)
    for role in service.roles:
        offload, ascend = service.offload(role), service.vendor(role) == "ascend"
        if offload is None or version < (0, 11) or (offload.cpu and offload.blocks):
            continue
        engine = f"{'vllm-ascend' if ascend else 'vLLM'} {service.engine_version}"
        if offload.cpu and version < (kv_config.ASCEND_SIMPLE_OFFLOAD if ascend else (0, 14)):
            yield Fault(
                service.offload_path(role, "cpu"), f"{engine} counts the tier in blocks", "use blocks"
            )
        elif offload.blocks and not ascend and version >= (0, 14):
            yield Fault(service.offload_path(role, "blocks"), f"{engine} sizes the tier in bytes", "use cpu")
        for key in sorted(offload.extra.keys() & _DERIVED_KEYS.keys()):
            path = f"{service.offload_path(role, 'extra')}.{key}"
            yield Fault(path, "is derived from a field", f"use offload.{_DERIVED_KEYS[key]}")


def a_simple_tier_has_what_it_reads(service: Service) -> Iterator[Fault]:
    for role in service.roles:
        offload, engine = service.offload(role), f"vllm-ascend {service.engine_version}"
        if offload is None or not kv_config.tier_is_simple(service, role):
            continue
        if offload.blocks:
            reason = (
                f"{engine} sizes the tier in bytes, so it gets the default of 8Gi for each data-parallel rank"
            )
            yield warning(service.offload_path(role, "blocks"), reason, "use cpu")
        if offload.block_size:
            reason = f"{engine} offloads the device's own blocks"
            yield warning(service.offload_path(role, "blockSize"), reason, "remove it")
        if prefix_caching(service, role) is False:
            reason = f"{engine} offloads nothing while prefix caching is off, as it is for {role}"
            yield warning("spec.kv.offload", reason, "remove one of the two settings")


def the_cpu_tier_fits(service: Service) -> Iterator[Fault]:
    for role in service.roles:
        pool, tier = service.pool(role), memory.tier_bytes(service, role)
        if not tier:
            continue
        path, size = service.offload_path(role, "cpu"), quantity(tier)
        limit, request = pool.resources.limits.get("memory"), pool.resources.requests.get("memory")
        pinned, least = memory.tier_is_pinned(service, role), memory.recommended_limit(service, role)
        in_shared = kv_config.tier_is_in_shared_memory(service, role) and not pinned
        if limit is not None and amount(limit) <= tier:
            reason = f"{size} leaves nothing of {role}'s memory limit of {limit}"
            yield Fault(path, reason, f"lower it, or raise spec.{role}.resources.limits.memory")
        elif limit is not None and amount(limit) < least:
            cause = "can take twice its size as pinned memory" if pinned else "counts against it"
            reason = f"{limit} may get the engine killed: the CPU tier of {size} {cause}"
            yield warning(f"spec.{role}.resources.limits.memory", reason, f"raise it to {quantity(least)}")
        elif request is not None and amount(request) <= tier:
            reason = f"{request} does not cover the CPU tier of {size}, so the node may evict the pod"
            yield warning(f"spec.{role}.resources.requests.memory", reason, "remove it, and it is derived")
        if in_shared and pool.shared_memory is not None and amount(pool.shared_memory) <= tier:
            reason = f"{pool.shared_memory} is too small: the CPU tier of {size} is a file in /dev/shm"
            yield Fault(f"spec.{role}.sharedMemory", reason, "remove it, and it is derived")


def a_tier_in_blocks_has_its_memory_stated(service: Service) -> Iterator[Fault]:
    for role in service.roles:
        offload, resources = service.offload(role), service.pool(role).resources
        if offload and offload.blocks and "memory" not in resources.requests | resources.limits:
            reason = f"is not set, and a count of blocks does not say how much {role}'s CPU tier takes"
            fix = "set it to cover the tier and the engine"
            yield warning(f"spec.{role}.resources.requests.memory", reason, fix)


def extra_leaves_the_disk_tier_in_effect(service: Service) -> Iterator[Fault]:
    for role in service.roles:
        offload, path = service.offload(role), service.offload_path(role, "extra")
        if offload is None or offload.disk is None:
            continue
        if "secondary_tiers" in offload.extra:
            yield Fault(f"{path}.secondary_tiers", "would replace the disk tier", "keep it or offload.disk")
        name = offload.extra.get("spec_name", kv_config.TIERING_SPEC)
        if name != kv_config.TIERING_SPEC and "spec_module_path" not in offload.extra:
            yield Fault(f"{path}.spec_name", f"{name} has no tier below it", "keep it or offload.disk")


def offload_blocks_hold_whole_device_blocks(service: Service) -> Iterator[Fault]:
    for role in service.roles:
        offload, path = service.offload(role), service.offload_path(role, "blockSize")
        if offload is None or not offload.block_size:
            continue
        usual = (
            128 if service.vendor(role) in ("ascend", "none") else 64 if release(service) >= (0, 34) else 16
        )
        device = service.spec.kv.block_size or usual
        if "blocks_per_chunk" in offload.extra:
            yield Fault(path, "is set together with extra.blocks_per_chunk", "keep one of them")
        elif offload.block_size % device:
            reason = f"{offload.block_size} is no multiple of the device's block size of {device}"
            yield Fault(path, reason, f"write a multiple of {device}, or set spec.kv.blockSize")


def the_platform_can_offload(service: Service) -> Iterator[Fault]:
    for role in service.roles:
        offload, vendor = service.offload(role), service.vendor(role)
        if offload and vendor == "none" and "spec_module_path" not in offload.extra:
            reason = "vLLM offloads only from a GPU"
            fix = "remove it, or name a plugin in extra.spec_name and extra.spec_module_path"
            yield Fault(service.offload_path(role, "blocks" if offload.blocks else "cpu"), reason, fix)
        if offload and offload.disk:
            path = service.offload_path(role, "disk")
            if vendor == "ascend":
                yield Fault(path, "vllm-ascend has only the CPU tier", "remove it")
            elif service.pool(role).parallelism.nodes > 1:
                yield Fault(path, f"vLLM has no disk tier on several nodes, as {role} is", "remove it")
            elif not (offload.disk.claim_name or offload.disk.storage_class_name):
                reason = "vLLM deletes no block files, and the pod is evicted when this emptyDir is full"
                yield warning(path, reason, "add storageClassName, so that a full volume only refuses writes")


RULES: Final = (
    offload_is_sized_in_the_engines_unit,
    a_simple_tier_has_what_it_reads,
    the_cpu_tier_fits,
    a_tier_in_blocks_has_its_memory_stated,
    extra_leaves_the_disk_tier_in_effect,
    offload_blocks_hold_whole_device_blocks,
    the_platform_can_offload,
)
