"""Rules for `model`, and for the URIs of adapters and draft models."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Final

from tandem.api.faults import Fault, warning
from tandem.api.service import Service

# What git refuses in a name, and what it takes but is almost surely pasted by mistake.
_NOT_IN_A_REVISION: Final = re.compile(r"""[^!-~]|[~^:?*\[\\"']|\.\.|//|@\{|(^|/)\.|^/|[./,;]$|\.lock$""")


def only_hub_models_have_revisions(service: Service) -> Iterator[Fault]:
    if service.spec.model.revision and not service.source.hub:
        yield Fault("spec.model.revision", "only an hf:// model has revisions", "remove the field")


def a_revision_is_a_git_name(service: Service) -> Iterator[Fault]:
    revision = service.spec.model.revision
    if not revision or not _NOT_IN_A_REVISION.search(revision):
        return
    plain = unicodedata.normalize("NFKC", revision).strip(" .,;\"'")
    fix = (
        "write a commit, tag or branch" if not plain or _NOT_IN_A_REVISION.search(plain) else f"write {plain}"
    )
    yield warning("spec.model.revision", f"{revision!r} does not look like a commit, tag or branch", fix)


def paths_do_not_escape(service: Service) -> Iterator[Fault]:
    for path, uri in service.uris():
        if _has_parent_segment(uri):
            yield Fault(path, "holds a .. step", "write the path directly")
    file = service.spec.model.file
    if file and (file.startswith("/") or _has_parent_segment(file)):
        yield Fault("spec.model.file", "leaves the model's folder", "write a path relative to model.uri")


def a_buckets_path_is_plain(service: Service) -> Iterator[Fault]:
    for path, uri in service.uris():
        if service.locate(uri).objects and "." in uri.split("/"):
            yield Fault(path, "holds a . step, which a bucket would take for a name", "remove the step")


def paired_pools_pin_their_image(service: Service) -> Iterator[Fault]:
    image = service.source.image
    if service.spec.prefill and image and image.rpartition("/")[2].partition(":")[2] in ("", "latest"):
        reason = "names the latest image, so prefill and decode pods may load other weights"
        yield warning("spec.model.uri", reason, "give it a version's tag, or a digest")


def adapters_have_names_of_their_own(service: Service) -> Iterator[Fault]:
    taken = {service.served_name}
    for index, adapter in enumerate(service.spec.model.adapters):
        if adapter.name in taken:
            reason = f"{adapter.name} already names the model or another adapter"
            yield Fault(f"spec.model.adapters[{index}].name", reason, "choose another")
        taken.add(adapter.name)


def live_adapters_need_no_new_volume(service: Service) -> Iterator[Fault]:
    for index, adapter in enumerate(service.spec.model.adapters if service.loads_adapters_live else ()):
        path, source, own = f"spec.model.adapters[{index}].uri", service.locate(adapter.uri), service.source
        if _has_parent_segment(adapter.uri):
            yield Fault(path, "holds a .. step", "write the path directly")
        elif source.objects or source.claim not in (None, own.claim) or source.image not in (None, own.image):
            reason = "is where a running pod cannot reach, and adapterLoading is live"
            fix = "use hf://, the model's own claim or image, or file:// on a volume that podTemplate mounts"
            yield Fault(path, reason, fix)


def aliases_have_names_of_their_own(service: Service) -> Iterator[Fault]:
    taken = {service.served_name: "the model's name"}
    taken |= {adapter.name: "an adapter's name" for adapter in service.spec.model.adapters}
    for index, alias in enumerate(service.spec.model.aliases):
        if alias in taken:
            yield Fault(f"spec.model.aliases[{index}]", f"{alias} is {taken[alias]} already", "remove it")
        taken.setdefault(alias, "an alias")


def pooling_has_no_decode_phase(service: Service) -> Iterator[Fault]:
    spec = service.spec
    if spec.model.is_pooling:
        for path, value in (
            ("spec.prefill", spec.prefill),
            ("spec.engine.speculative", spec.engine.speculative),
            ("spec.engine.structuredOutput", spec.engine.structured_output),
        ):
            if value:
                yield Fault(path, f"a model with task {spec.model.task} generates no tokens", "remove it")


def transcription_runs_in_one_pool(service: Service) -> Iterator[Fault]:
    if service.spec.model.task == "transcribe" and service.spec.prefill:
        reason = "a transcription is not handed from one pool to another, so prefill would stay idle"
        yield Fault("spec.prefill", reason, "remove it")


def a_mirror_has_something_to_serve(service: Service) -> Iterator[Fault]:
    if service.spec.model.mirror and not service.downloads:
        yield Fault("spec.model.mirror", "only hf:// models come from a mirror", "remove the field")


def _has_parent_segment(path: str) -> bool:
    return ".." in path.split("/")


RULES: Final = (
    only_hub_models_have_revisions,
    a_revision_is_a_git_name,
    paths_do_not_escape,
    a_buckets_path_is_plain,
    paired_pools_pin_their_image,
    adapters_have_names_of_their_own,
    live_adapters_need_no_new_volume,
    aliases_have_names_of_their_own,
    pooling_has_no_decode_phase,
    transcription_runs_in_one_pool,
    a_mirror_has_something_to_serve,
)
