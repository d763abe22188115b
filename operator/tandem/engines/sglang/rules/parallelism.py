"""Rules for a replica's GPUs, and for the batching and speculation that depend on their layout."""

from collections.abc import Iterator
from typing import Final

from tandem.api.faults import Fault, warning
from tandem.api.service import Service
from tandem.engines import host
from tandem.engines.sglang.flags import DECODE_CACHE, FLAGS

_METHOD: Final = "spec.engine.speculative.method"


def data_and_expert_parallelism_suit_the_layout(service: Service) -> Iterator[Fault]:
    for role in service.roles:
        shape, base = service.pool(role).parallelism, f"spec.{role}.parallelism"
        if shape.data > 1 and (shape.nodes > 1 or shape.attention_data > 1):
            other = "several nodes" if shape.nodes > 1 else "attentionData"
            fix = f"use spec.{role}.replicas, or attentionData inside a larger tensor"
            yield Fault(f"{base}.data", f"SGLang cannot combine whole copies with {other}", fix)
        if shape.expert and shape.tensor == 1:
            reason = "SGLang spreads experts over the tensor GPUs, and there is one"
            yield Fault(f"{base}.expert", reason, "raise tensor, or remove the field")


def each_group_gets_work(service: Service) -> Iterator[Fault]:
    for role in service.roles:
        batching, groups = service.pool(role).batching, service.pool(role).parallelism.attention_data
        base, page = f"spec.{role}.batching", service.spec.kv.block_size or 1
        if batching.max_sequences and batching.max_sequences < groups:
            reason = f"{batching.max_sequences} leaves some of the {groups} attention groups no request"
            yield Fault(f"{base}.maxSequences", reason, f"raise it to {groups}")
        computes_prompts = role == "prefill" or not service.transfer
        if batching.max_tokens and batching.chunked_prefill is not False and computes_prompts:
            chunk = batching.max_tokens // groups
            if not chunk or chunk % page:
                reason = f"gives chunks of {chunk} tokens, and SGLang needs whole blocks of {page}"
                yield Fault(f"{base}.maxTokens", reason, f"write a multiple of {page * groups}")


def speculation_suits_the_layout(service: Service) -> Iterator[Fault]:
    speculative = service.spec.engine.speculative
    if speculative is None:
        return
    method = speculative.method
    if method == "draft" and service.spec.model.adapters:
        yield Fault(_METHOD, "SGLang cannot combine a draft model with adapters", "use eagle or ngram")
    for role in service.roles:
        shape = service.pool(role).parallelism
        if shape.attention_data > 1 and method in ("ngram", "draft"):
            yield Fault(_METHOD, f"SGLang cannot combine {method} with attentionData", "use eagle or mtp")
        opted_in = any(entry.name == "SGLANG_ENABLE_PP_SPEC" for entry in service.env(role))
        if shape.pipeline > 1 and not (method in ("eagle", "mtp") and (role == "prefill" or opted_in)):
            reason = "SGLang speculates across pipeline stages only on prefill, with eagle or mtp"
            yield Fault(f"spec.{role}.parallelism.pipeline", reason, "use tensor instead")
    if (
        method in ("ngram", "draft")
        and service.transfer
        and FLAGS.in_args(service, "decode", DECODE_CACHE) is not None
    ):
        reason = f"SGLang cannot combine decode's prefix cache with {method}"
        yield Fault(FLAGS.path(service, "decode", DECODE_CACHE), reason, "remove it")


def pods_of_a_replica_load_together(service: Service) -> Iterator[Fault]:
    """No flag changes that limit, and a pod's download counts."""
    spans_nodes = any(service.pool(role).parallelism.nodes > 1 for role in service.roles)
    if spans_nodes and service.source.hub and not host.shares_its_cache(service):
        reason = (
            "is not set, so each pod downloads alone, and SGLang exits if one is 8 minutes behind another"
        )
        yield warning("spec.model.cache.claimName", reason, "name a ReadWriteMany claim")


RULES: Final = (
    data_and_expert_parallelism_suit_the_layout,
    each_group_gets_work,
    speculation_suits_the_layout,
    pods_of_a_replica_load_together,
    host.no_gpu_is_idle,
)
