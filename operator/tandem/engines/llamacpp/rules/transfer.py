"""What a hand-off by slot files needs of the two pools."""

from collections.abc import Iterator
from typing import Final

from tandem.api.faults import Fault, warning
from tandem.api.service import Service
from tandem.engines import layout
from tandem.engines.capabilities import refused
from tandem.engines.flags import arg_entries
from tandem.engines.llamacpp.flags import FLAGS, PAIR_FLAGS
from tandem.engines.llamacpp.launch import slots

# These change the KV too, and each mention adds to the others, so they are stated in one place.
_CUMULATIVE: Final = frozenset(
    {"--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled", "--override-kv"}
)
_NO_DRAFT: Final = "saves no KV of a draft model with a slot"
_UNFIT: Final = {
    "--kv-unified": "would clear a slot between its restore and its request",
    "--mmproj": "cannot save the slots of a multimodal model",
    "--model-draft": _NO_DRAFT,
    "--hf-repo-draft": _NO_DRAFT,
}
_PROJECTOR: Final = frozenset({"-mm", "-mmu", "--mmproj-url", "--mmproj-auto"})
_OR_ONE_POOL: Final = "remove it, or spec.prefill"


def pools_have_as_many_slots(service: Service) -> Iterator[Fault]:
    if service.transfer and (wanted := slots(service, "decode")) != slots(service, "prefill"):
        reason = "llama.cpp restores a slot only from a server with as many slots"
        yield Fault("spec.prefill.batching.maxSequences", reason, f"set it to decode's {wanted}")


def fields_suit_slot_files(service: Service) -> Iterator[Fault]:
    transfer, speculative = service.transfer, service.spec.engine.speculative
    if transfer is None:
        return
    settings: list[tuple[str, object, str]] = [
        (
            "spec.kv.transfer.lease",
            not transfer.has_default_lease,
            "holds nothing once it has sent a slot's file",
        ),
        ("spec.kv.transfer.extra", transfer.extra, "has no connector settings"),
    ]
    yield from refused("llama.cpp", settings)
    fields: list[tuple[str, object, str]] = [
        ("spec.model.adapters", service.spec.model.adapters, "does not save which adapter a slot's KV is of"),
        ("spec.engine.speculative", speculative and speculative.method != "ngram", _NO_DRAFT),
    ]
    for role in filter(service.offload, service.roles):
        fields.append((service.offload_path(role, "cpu"), True, "keeps no prompt cache for pinned slots"))
    yield from refused("llama.cpp", fields, _OR_ONE_POOL)


def flags_suit_slot_files(service: Service) -> Iterator[Fault]:
    for path, word in arg_entries(service) if service.transfer else ():
        if (flag := FLAGS.among(word, _UNFIT)) and not word.startswith("--no-"):
            yield Fault(path, f"with {flag}, llama.cpp {_UNFIT[flag]}", _OR_ONE_POOL)
        elif not path.startswith("spec.engine.") and (flag := FLAGS.among(word, _CUMULATIVE)):
            reason = f"{flag} changes the KV, which both pools must share"
            yield Fault(path, reason, "move it to spec.engine.args")


def pools_share_their_layout(service: Service) -> Iterator[Fault]:
    return layout.pools_agree(PAIR_FLAGS, service)


def no_projector_is_asked_for(service: Service) -> Iterator[Fault]:
    for path, word in arg_entries(service) if service.transfer else ():
        if FLAGS.among(word, _PROJECTOR) and not word.startswith("--no-"):
            yield warning(path, f"llama.cpp {_UNFIT['--mmproj']}", _OR_ONE_POOL)


def pools_load_the_same_file(service: Service) -> Iterator[Fault]:
    if service.transfer and service.source.hub:
        reason = (
            "llama.cpp cannot pin a revision, so pods that start at different times may load other weights"
        )
        yield warning("spec.model.uri", reason, "put the file on a claim, and use pvc://")


RULES: Final = (
    pools_have_as_many_slots,
    fields_suit_slot_files,
    flags_suit_slot_files,
    pools_share_their_layout,
    no_projector_is_asked_for,
    pools_load_the_same_file,
)
