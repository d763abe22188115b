"""Whether the engines have the live adapters that the spec lists."""

from collections.abc import Iterator, Sequence

from tandem.kube.objects import Object, name_of
from tandem.plan.observe import reasons
from tandem.plan.observe.finding import Finding, Level
from tandem.plan.observe.snapshot import Snapshot
from tandem.state import AdapterPhase, AdapterState, Capability


def adapters_behind(snapshot: Snapshot, healthy: Sequence[Object]) -> Iterator[Finding]:
    """So that `Ready` waits for an edit of the adapters, though it starts no pod."""
    wanted = {(each.name, each.version) for each in snapshot.service.live_adapters}
    names = {name for name, _ in wanted}
    for pod, listed in _listings(snapshot, healthy):
        tried = {(each.name, each.version) for each in listed if each.phase != AdapterPhase.LOADING}
        if not wanted <= tried or any(each.name not in names for each in listed):
            yield Finding(
                Level.PROGRESS, reasons.LOADING_ADAPTERS, f"{pod}: is loading or unloading adapters"
            )


def adapter_failures(snapshot: Snapshot, healthy: Sequence[Object]) -> Iterator[Finding]:
    """One for each adapter, from the first pod that failed to load it."""
    failures = {
        (each.name, each.version): (pod, each.detail)
        for pod, listed in reversed(list(_listings(snapshot, healthy)))
        for each in listed
        if each.phase == AdapterPhase.FAILED
    }
    for index, adapter in enumerate(snapshot.service.live_adapters):
        if failure := failures.get((adapter.name, adapter.version)):
            headline = f"spec.model.adapters[{index}]: {failure[0]} cannot load {adapter.name}"
            fix = "correct its uri or its files. An earlier version goes on serving where it is loaded"
            yield Finding(Level.TROUBLE, reasons.ADAPTER_FAILED, headline, failure[1], fix)


def _listings(snapshot: Snapshot, pods: Sequence[Object]) -> Iterator[tuple[str, Sequence[AdapterState]]]:
    for pod in pods if snapshot.service.loads_adapters_live else ():
        member = snapshot.reports.member(name_of(pod))
        if member and Capability.LIVE_ADAPTERS in member.capabilities:
            yield name_of(pod), member.adapters or ()
