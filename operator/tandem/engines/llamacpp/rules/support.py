"""The fields and choices that llama.cpp does not have."""

from collections.abc import Iterator
from typing import Final

from tandem.api.faults import Fault
from tandem.api.service import Service
from tandem.engines.capabilities import refused

_TITLE: Final = "llama.cpp"
_OR_ANOTHER_ENGINE: Final = "remove it, or set engine.type to vllm"
_NO_SUCH_SPLIT: Final = {"data", "expert", "nodes"}


def fields_have_a_meaning(service: Service) -> Iterator[Fault]:
    model = service.spec.model
    fields: list[tuple[str, object, str]] = [
        ("spec.model.revision", model.revision, "cannot choose a revision; a pvc:// model is pinned"),
        ("spec.model.dtype", model.dtype, "takes the weights' type from the GGUF file"),
        ("spec.model.trustRemoteCode", model.trust_remote_code, "runs no code from a model"),
        ("spec.kv.blockSize", service.spec.kv.block_size, "keeps its cache in slots, not blocks"),
    ]
    for role in service.roles:
        fraction, chunked = service.gpu(role).memory_fraction, service.pool(role).batching.chunked_prefill
        fields += [
            (service.gpu_path(role, "memoryFraction"), fraction, "sizes its memory from model.maxLength"),
            (f"spec.{role}.batching.chunkedPrefill", chunked is False, "always splits long prompts"),
        ]
    yield from refused(_TITLE, fields)


def fields_of_other_engines_are_unset(service: Service) -> Iterator[Fault]:
    spec, speculative = service.spec, service.spec.engine.speculative
    fields: list[tuple[str, object, str]] = [
        ("spec.model.quantization", spec.model.quantization, "takes the quantization from the GGUF file"),
        ("spec.engine.speculative.extra", speculative and speculative.extra, "takes such settings in args"),
        ("spec.engine.structuredOutput", spec.engine.structured_output, "has one grammar engine"),
        ("spec.kv.events.enabled", spec.kv.events.enabled, "publishes no KV events"),
    ]
    for role in service.roles:
        for key in service.pool(role).parallelism.model_dump(exclude_defaults=True, include=_NO_SUCH_SPLIT):
            fields.append((f"spec.{role}.parallelism.{key}", True, "splits one model over one pod's GPUs"))
        stated = service.stated_offload(role).model_dump(
            by_alias=True, exclude_defaults=True, exclude={"cpu"}
        )
        fields += [
            (service.offload_path(role, key), True, "has only a prompt cache, sized by cpu") for key in stated
        ]
    yield from refused(_TITLE, fields, _OR_ANOTHER_ENGINE)


def ascend_needs_an_image(service: Service) -> Iterator[Fault]:
    for role in service.roles:
        if service.vendor(role) == "ascend" and not service.spec.engine.image:
            reason = "Tandem knows no llama.cpp image for Ascend"
            yield Fault(service.gpu_path(role, "vendor"), reason, "set spec.engine.image")


RULES: Final = (
    fields_have_a_meaning,
    fields_of_other_engines_are_unset,
    ascend_needs_an_image,
)
