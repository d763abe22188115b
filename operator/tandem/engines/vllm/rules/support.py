"""The fields and choices that vLLM, or this version of it, does not have."""

from collections.abc import Iterator
from typing import Final

from tandem.api.faults import Fault, warning
from tandem.api.service import Service
from tandem.engines.vllm import extras, speculation
from tandem.engines.vllm.release import Version, dotted, release

# From each first version, up to but not including the second.
_BACKENDS: Final[dict[str, tuple[Version, Version | None]]] = {
    "auto": ((0, 8, 2), None),
    "xgrammar": ((0, 6, 5), None),
    "guidance": ((0, 8, 2), None),
    "outlines": ((0, 6), None),
    "lm-format-enforcer": ((0, 6), (0, 35)),
}


def version_is_supported(service: Service) -> Iterator[Fault]:
    version = service.engine_version
    if release(service) < (0, 6):
        yield Fault("spec.engine.version", f"vLLM {version} is older than 0.6", "use a later one")
    elif service.transfer and release(service) < (0, 22):
        reason = f"vLLM {version} has no lease on the blocks that prefill holds"
        yield Fault("spec.prefill", reason, "use vLLM 0.22.0 or later, or remove the pool")


def model_is_a_folder(service: Service) -> Iterator[Fault]:
    if service.spec.model.file:
        reason = "vLLM loads a whole repository or folder"
        yield Fault("spec.model.file", reason, "remove it, or set engine.type to llamacpp for a GGUF file")


def fields_exist_in_this_version(service: Service) -> Iterator[Fault]:
    speculative = service.spec.engine.speculative
    needs: list[tuple[str, object, Version]] = [
        ("spec.model.maxLength", service.spec.model.max_length == "auto", (0, 14)),
        ("spec.model.adapterLoading", service.loads_adapters_live, (0, 11)),
        ("spec.kv.connectors", service.spec.kv.connectors, (0, 9)),
        ("spec.kv.events", service.spec.kv.events.enabled, (0, 9)),
        ("spec.model.task", service.spec.model.task not in ("generate", "embed"), extras.RUNNER),
    ]
    if speculative:
        needs.append(("spec.engine.speculative.extra", speculative.extra, speculation.SPECULATIVE_CONFIG))
    for role in service.roles:
        shape, base = service.pool(role).parallelism, f"spec.{role}.parallelism"
        needs += [
            (f"{base}.expert", shape.expert, (0, 8)),
            (f"{base}.data", shape.data > 1, (0, 9)),
            (f"{base}.nodes", shape.nodes > 1, (0, 11, 1)),
        ]
        if offload := service.offload(role):
            since: Version = (0, 12) if service.vendor(role) == "ascend" else (0, 11)
            needs += [
                (service.offload_path(role, "blocks" if offload.blocks else "cpu"), True, since),
                (service.offload_path(role, "disk"), offload.disk, (0, 22)),
            ]
    for path, is_set, since in needs:
        if is_set and release(service) < since:
            reason = f"needs vLLM {dotted(since)} or later, and this is {service.engine_version}"
            yield Fault(path, reason, "remove it, or use a later version")


def choices_exist_in_this_version(service: Service) -> Iterator[Fault]:
    engine, version = service.spec.engine, release(service)
    if backend := engine.structured_output:
        known = [name for name, (since, gone) in _BACKENDS.items() if since <= version < (gone or (99,))]
        if backend not in known:
            report = Fault if backend in _BACKENDS or version < (0, 36) else warning
            reason = f"vLLM {service.engine_version} is not known to have {backend}"
            yield report("spec.engine.structuredOutput", reason, f"use one of {', '.join(known)}")


RULES: Final = (
    version_is_supported,
    model_is_a_folder,
    fields_exist_in_this_version,
    choices_exist_in_this_version,
    speculation.the_method_is_in_this_version,
)
