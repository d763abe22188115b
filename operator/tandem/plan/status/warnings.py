"""`status.warnings`: findings that block nothing."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final

from tandem.api import names
from tandem.api.faults import Fault
from tandem.api.service import Service
from tandem.api.status import Restart, Status
from tandem.kube.objects import Object, name_of, role_of, status_of
from tandem.plan.observe import reasons
from tandem.plan.observe.adapters import adapter_failures
from tandem.plan.observe.crashes import past_exits
from tandem.plan.observe.diagnosis import containers
from tandem.plan.observe.finding import Finding, Level
from tandem.plan.observe.router_faults import router_warnings
from tandem.plan.observe.routers import RouterReports
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.api_keys import KeyTransition
from tandem.plan.rollout.children import Plan
from tandem.plan.rollout.readiness import Readiness
from tandem.render.api_keys import secret_of_spec
from tandem.render.engine_pod import outgrown_sidecar_limit
from tandem.render.image import TandemImage
from tandem.render.pool import FrozenPool
from tandem.state import Capability
from tandem.units import seconds

_ROUTE_CONDITIONS: Final = ("Accepted", "ResolvedRefs")
_MAX_LOST: Final = 8
_FIRST_RELEASE_RESTART: Final = re.compile(
    r"(\S+): \S+ (?:restarted by its sidecar|exited with code|ran out of memory)"
)


def service_warnings(snapshot: Snapshot, plan: Plan | None, readiness: Readiness) -> Iterator[Finding]:
    yield from readiness.lost[:_MAX_LOST]
    yield from (each.note for each in (plan.last_replicas if plan else ()) if each.note)
    yield from router_warnings(snapshot)
    if service := snapshot.accepted:
        for fault in snapshot.errors:
            fix = (
                "this release would refuse the spec: it goes on running, but its next edit must correct this"
            )
            yield Finding(Level.TROUBLE, reasons.OUTDATED_SPEC, str(fault), fix=fix)
        yield from spec_warnings(service, snapshot.warnings, plan.frozen if plan else {}, snapshot.image)
        yield from feature_warnings(service, readiness.pods, snapshot.reports)
        yield from adapter_failures(snapshot, readiness.healthy)
        yield from snapshot.missed_targets
        yield from api_key_warnings(service, plan.keys) if plan else ()
        yield from route_warnings(snapshot.children)


def spec_warnings(
    service: Service, faults: Sequence[Fault], frozen: Mapping[str, FrozenPool], image: TandemImage
) -> Iterator[Finding]:
    for fault in faults:
        yield Finding(Level.TROUBLE, reasons.SPEC_WARNING, str(fault))
    if service.spec.paused:
        yield Finding(Level.PROGRESS, reasons.PAUSED, "spec.paused: the operator changes nothing but status")
    drain = seconds(service.spec.health.drain_timeout)
    for role, pool in frozen.items():
        fix = f"to renew them, run tandem restart {service.name} -n {service.namespace} --pool {role}"
        if drain > pool.drain_timeout:
            headline = (
                f"spec.health.drainTimeout: {role} pods keep the grace period that they were made with, "
                f"so their drain is cut off after {pool.drain_timeout:g}s, not {drain:g}s"
            )
            yield Finding(Level.TROUBLE, reasons.DRAIN_TIMEOUT_TOO_LONG, headline, fix=fix)
        if limit := outgrown_sidecar_limit(service, role, pool.pod_template, image):
            headline = (
                f"spec.router.maxRequestSize: {role} sidecars keep the memory limit of {limit} that they "
                "were made with, and requests of this size could exceed it"
            )
            yield Finding(Level.TROUBLE, reasons.REQUEST_SIZE_TOO_LARGE, headline, fix=fix)
        if pool.sidecar_image != image.reference:
            headline = f"{role} pods run the sidecar {pool.sidecar_image}, not {image.reference}"
            yield Finding(Level.PROGRESS, reasons.OUTDATED_SIDECAR, headline, fix=fix)
        if not service.spec.engine.image and pool.registry_prefix != image.registry_prefix:
            source = pool.registry_prefix or "its official registry"
            headline = f"{role} pods pull the engine from {source}, as before the registry prefix changed"
            yield Finding(Level.PROGRESS, reasons.OUTDATED_REGISTRY, headline, fix=fix)


def feature_warnings(service: Service, pods: Sequence[Object], reports: RouterReports) -> Iterator[Finding]:
    """What the spec asks for, and a sidecar that is frozen with its revision cannot do."""
    has_tenants = service.spec.tenants or any(each.keys and each.keys.tenants > 1 for each in reports.routers)
    for role in service.roles:
        members = [each for pod in pods if role_of(pod) == role and (each := reports.member(name_of(pod)))]
        restart = f"run tandem restart {service.name} -n {service.namespace} --pool {role}"
        lacks_routes = any(Capability.EXTRA_ROUTES not in member.capabilities for member in members)
        if role == "decode" and service.spec.expose.extra_routes and lacks_routes:
            headline = "spec.expose.extraRoutes: decode pods run a sidecar that is too old to serve them"
            yield Finding(Level.TROUBLE, reasons.FEATURE_OFF, headline, fix=f"to turn them on, {restart}")
        if has_tenants and any(Capability.TENANTS not in member.capabilities for member in members):
            headline = f"spec.tenants: {role} pods run a sidecar that is too old to tell tenants apart"
            fix = f"for fair queues, exact limits and private responses, {restart}"
            yield Finding(Level.TROUBLE, reasons.FEATURE_OFF, headline, fix=fix)
        if service.targets and any(member.timings is None for member in members):
            headline = f"spec.targets: {role} pods run a sidecar that is too old to time its engine"
            fix = f"to size the pool for them, {restart}"
            yield Finding(Level.TROUBLE, reasons.FEATURE_OFF, headline, fix=fix)


def api_key_warnings(service: Service, keys: KeyTransition) -> Iterator[Finding]:
    def warning(text: str, fix: str = "") -> Finding:
        return Finding(Level.PROGRESS, reasons.OLD_API_KEYS, f"spec.expose.apiKeySecret: {text}", fix=fix)

    for secret in keys.other_secrets:
        text = f"the keys in Secret {secret.name} ({secret.key}) stay valid until its last pod is gone"
        yield warning(text, "keep the Secret until then")
    own = secret_of_spec(service)
    if own and "" in keys.files.values():
        yield warning(
            "engine pods accept calls with no key until the last pod from before it was set is gone"
        )
    if set(keys.files.values()) - {"", *(each.file for each in (own, *keys.other_secrets) if each)}:
        yield warning("the keys of an earlier Secret stay valid until the routers have been replaced")


def route_warnings(children: Iterable[Object]) -> Iterator[Finding]:
    """Only warnings: the service answers inside the cluster, and a gateway must not hold up a rollout."""
    for route in (child for child in children if child["kind"] == "HTTPRoute"):
        generation = route["metadata"].get("generation")
        for parent in status_of(route).get("parents") or ():
            for entry in parent.get("conditions") or ():
                is_current = entry.get("observedGeneration", generation) == generation
                if is_current and entry["type"] in _ROUTE_CONDITIONS and entry["status"] == "False":
                    headline = f"spec.expose.gateway: Gateway {parent['parentRef']['name']} refuses the route"
                    detail = ": ".join(filter(None, (entry.get("reason"), entry.get("message"))))
                    yield Finding(Level.TROUBLE, reasons.ROUTE_REFUSED, headline, detail)


def restart_warnings(snapshot: Snapshot, readiness: Readiness) -> Iterator[tuple[str, Finding]]:
    """Past restarts, each with its pod. The record stands while the pod is unhealthy or not reported on."""
    on_record = snapshot.status.restarts or _restarts_in_warnings(snapshot.status)
    for pod in readiness.pods:
        name = name_of(pod)
        member = snapshot.reports.member(name)
        recorded = [restart.message for restart in on_record if restart.pod == name]
        if name in readiness.pod_findings or (recorded and member is None and role_of(pod) != names.ROUTER):
            found = [Finding(Level.PROGRESS, reasons.CONTAINER_RESTARTED, line) for line in recorded]
        else:
            found = past_exits(pod, containers(pod), member)
        yield from ((name, finding) for finding in found)


def _restarts_in_warnings(status: Status) -> list[Restart]:
    """The first release had no `status.restarts`. It began each such warning with the pod's name."""
    matches = filter(None, map(_FIRST_RELEASE_RESTART.match, status.warnings))
    return [Restart(pod=found[1], message=found.string) for found in matches]
