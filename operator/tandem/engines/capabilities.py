"""Refuses what only some engines support, so that an engine's own rules need not know of the others."""

import re
from collections.abc import Iterable, Iterator
from typing import Final

from tandem.api.faults import Fault, warning
from tandem.api.service import Service
from tandem.engines.interface import Engine
from tandem.engines.routes import extra_route_fault

_REMOVE: Final = "remove the field"
_PINNED: Final = re.compile(r"[0-9a-f]+|v?[0-9]+(\.[0-9]+)*")  # a commit, or a release's tag
_RESULTS: Final = {
    "embed": "embeddings",
    "score": "scores or rankings",
    "classify": "classifications",
    "transcribe": "transcriptions",
}


def refused(title: str, fields: Iterable[tuple[str, object, str]], fix: str = _REMOVE) -> Iterator[Fault]:
    """A fault for each path whose value is set. The reason follows the engine's title."""
    for path, is_set, reason in fields:
        if is_set:
            yield Fault(path, f"{title} {reason}", fix)


def faults(engine: Engine, service: Service) -> Iterator[Fault]:
    yield from _fields(engine, service)
    yield from _task(engine, service)
    yield from _extra_routes(service)
    yield from _pinned_weights(engine, service)
    yield from _connector(engine, service)
    yield from _speculation(engine, service)
    yield from _attention_groups(engine, service)


def _fields(engine: Engine, service: Service) -> Iterator[Fault]:
    if not engine.has_options_file:
        rows = [(path, options, "has no options file") for path, options in service.option_sets()]
        yield from refused(engine.title, rows, "use args, or set spec.engine.type")
    if service.spec.model.max_length == "auto" and not engine.fits_length:
        reason = f"{engine.title} cannot choose the longest that fits"
        yield Fault("spec.model.maxLength", reason, "write a number, which `tandem validate --fit` can check")
    if service.spec.kv.connectors and not engine.chains_connectors:
        reason = f"{engine.title} takes no list of KV connectors"
        yield Fault("spec.kv.connectors", reason, "remove it, and set up this engine's own store in args")
    if service.loads_adapters_live and not engine.loads_adapters_live:
        reason = f"Tandem loads no adapter into a running {engine.title}"
        yield Fault("spec.model.adapterLoading", reason, "remove it, and an edit of adapters is a rollout")
    for owner in service.spec.engine.sections():
        if owner != service.spec.engine.type:
            yield Fault(
                f"spec.engine.{owner}", f"is not read by {engine.title}", f"set engine.type to {owner}"
            )


def _task(engine: Engine, service: Service) -> Iterator[Fault]:
    if (task := service.spec.model.task) not in engine.tasks:
        reason = f"Tandem serves no {_RESULTS[task]} with {engine.title}"
        yield Fault("spec.model.task", reason, f"use {' or '.join(engine.tasks)}, or another engine.type")


def _extra_routes(service: Service) -> Iterator[Fault]:
    for index, text in enumerate(service.spec.expose.extra_routes):
        if reason := extra_route_fault(text):
            fix = 'remove it, or write an inference route such as "POST /infill"'
            yield Fault(f"spec.expose.extraRoutes[{index}]", reason, fix)


def _pinned_weights(engine: Engine, service: Service) -> Iterator[Fault]:
    revision = service.spec.model.revision
    can_pin = engine.has_revisions and service.source.hub
    if service.spec.prefill and can_pin and not _PINNED.fullmatch(revision or ""):
        state = "may be a branch" if revision else "is not set"
        reason = f"{state}, so prefill and decode pods that start at different times may load other weights"
        yield warning("spec.model.revision", reason, "set it to a commit")


def _connector(engine: Engine, service: Service) -> Iterator[Fault]:
    if connector := engine.connector(service):
        yield from connector.faults(service)
    elif service.transfer:
        reason = f"{engine.title} has no connector {service.transfer.connector}"
        known = " or ".join(dict.fromkeys(each.name for each in engine.connectors))
        yield Fault("spec.kv.transfer.connector", reason, f"use {known}")


def _speculation(engine: Engine, service: Service) -> Iterator[Fault]:
    speculative, base = service.spec.engine.speculative, "spec.engine.speculative"
    if speculative is None:
        return
    methods = engine.speculative_methods(service)
    if speculative.method not in methods:
        reason = f"{engine.title} has no method {speculative.method}"
        yield Fault(f"{base}.method", reason, f"use one of {', '.join(methods)}")
    elif methods[speculative.method] == "none" and speculative.model:
        yield Fault(f"{base}.model", f"{speculative.method} proposes from the prompt itself", _REMOVE)
    elif methods[speculative.method] == "required" and not speculative.model:
        reason = f"is required by the method {speculative.method}"
        yield Fault(f"{base}.model", reason, "write hf://org/name")


def _attention_groups(engine: Engine, service: Service) -> Iterator[Fault]:
    for role in service.roles:
        shape, path = service.pool(role).parallelism, f"spec.{role}.parallelism.attentionData"
        if shape.attention_data > 1 and not engine.has_attention_groups:
            yield Fault(path, f"{engine.title} has no attention groups inside tensor", _REMOVE)
        elif shape.tensor % shape.attention_data:
            reason = f"{shape.attention_data} groups do not divide a tensor size of {shape.tensor}"
            yield Fault(path, reason, "set tensor to a multiple of it")
