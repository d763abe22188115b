"""The layouts and model extras that llama.cpp's server is not started with."""

from collections.abc import Iterator
from typing import Final

from tandem.api.faults import Fault
from tandem.api.rules import Rule
from tandem.api.service import Service

_USE_VLLM: Final = "remove it, or set engine.type to vllm"


def fields_are_for_vllm(service: Service) -> Iterator[Fault]:
    spec = service.spec
    fields: list[tuple[str, object, str]] = [
        ("spec.model.quantization", spec.model.quantization, "takes the quantization from the GGUF file"),
        ("spec.model.adapters", spec.model.adapters, "does not choose an adapter by the model's name"),
        ("spec.engine.speculative", spec.engine.speculative, "takes its draft model in args"),
        ("spec.engine.structuredOutput", spec.engine.structured_output, "has one grammar engine"),
        ("spec.kv.events.enabled", spec.kv.events.enabled, "publishes no KV events"),
    ]
    for role in service.roles:
        for key in service.pool(role).parallelism.model_dump(exclude_defaults=True):
            fields.append(
                (f"spec.{role}.parallelism.{key}", True, "splits layers over gpu.count GPUs by itself")
            )
        if offload := service.offload(role):
            path = service.offload_path(role, "blocks" if offload.blocks else "cpu")
            fields.append((path, True, "has no offload connector"))
    for path, is_set, reason in fields:
        if is_set:
            yield Fault(path, f"llama.cpp {reason}", _USE_VLLM)


def ascend_needs_an_image(service: Service) -> Iterator[Fault]:
    for role in service.roles:
        if service.vendor(role) == "ascend" and not service.spec.engine.image:
            reason = "Tandem knows no llama.cpp image for Ascend"
            yield Fault(service.gpu_path(role, "vendor"), reason, "set spec.engine.image")


def a_cache_holds_one_pods_downloads(service: Service) -> Iterator[Fault]:
    cache = service.spec.model.cache
    if cache and not service.downloads:
        yield Fault("spec.model.cache", "llama.cpp keeps only hf:// downloads there", "remove the field")
    elif cache and cache.claim_name:
        reason = "llama.cpp's downloads are not known to be safe from another pod's"
        yield Fault(
            "spec.model.cache.claimName", reason, "give size, or put the file on the claim and use pvc://"
        )


RULES: Final[tuple[Rule, ...]] = (
    fields_are_for_vllm,
    ascend_needs_an_image,
    a_cache_holds_one_pods_downloads,
)
