"""A service's history: one entry for each spec that was applied, with how its rollout ended.

It is stored in the ConfigMap NAME-history. Later releases must read format 1.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Final

import msgspec
from msgspec import Raw, Struct, field
from msgspec.structs import replace

from tandem.api import names
from tandem.api.service import Service
from tandem.api.spec import EngineSpec
from tandem.api.status import Status
from tandem.kube.objects import Object, annotations, revision_of, role_of
from tandem.plan.diff import changed_fields, restart_keys
from tandem.plan.observe.acceptance import spec_digest
from tandem.plan.observe.snapshot import Snapshot
from tandem.render.overlay import by_name
from tandem.render.pool import FrozenPool
from tandem.validate.check import check

FILE: Final = "history.json"
FORMAT: Final = 1
MAX_ENTRIES: Final = 20
MAX_BYTES: Final = 256 << 10
RESTART_KEYS: Final = tuple(restart_keys(*names.ROLES))
_SIZES: Final = ("spec.paused", *(f"spec.{role}.replicas" for role in names.ROLES))
_NO_SPEC: Final = Raw(b"null")


class Outcome:
    IN_PROGRESS: Final = "InProgress"
    COMPLETED: Final = "Completed"
    ROLLED_BACK: Final = "RolledBack"
    SUPERSEDED: Final = "Superseded"  # another edit came first


class Entry(Struct, rename="camel", frozen=True, omit_defaults=True):
    number: int
    outcome: str
    started: str
    ended: str = ""
    reason: str = ""  # of a rollback
    message: str = ""
    changes: tuple[str, ...] = ()  # the fields that differ from the entry before
    revisions: dict[str, str] = field(default_factory=dict)  # by role
    engine_version: str = ""
    image: str = ""  # the engine's, where no spec says more
    digest: str = ""
    restarts: dict[str, str] = field(default_factory=dict)  # the annotations that are part of its revisions
    spec: Raw = _NO_SPEC  # not known of revisions that a release with no history stored

    @property
    def has_spec(self) -> bool:
        return self.spec != _NO_SPEC


class _Stored(Struct):
    format: int
    entries: Raw = Raw(b"[]")


class LaterFormat(Exception):
    """A later release wrote the history."""


def read(config_map: Object | None) -> list[Entry]:
    """Empty if someone has mangled it."""
    with contextlib.suppress(msgspec.MsgspecError):
        stored = msgspec.json.decode(((config_map or {}).get("data") or {}).get(FILE, ""), type=_Stored)
        if stored.format > FORMAT:
            raise LaterFormat(f"a later release wrote the history, in format {stored.format}")
        return msgspec.json.decode(stored.entries, type=list[Entry])
    return []


def written(entries: Sequence[Entry]) -> str:
    return msgspec.json.encode({"format": FORMAT, "entries": entries}).decode()


def restart_annotations(resource: Object) -> dict[str, str]:
    return {key: value for key, value in annotations(resource).items() if key in RESTART_KEYS}


def with_current(
    entries: Sequence[Entry],
    snapshot: Snapshot,
    status: Status,
    revisions: Mapping[str, str],
    before: Sequence[Object],
) -> list[Entry]:
    """`status` is about to be stored, `revisions` are the spec's, and `before` the children as found."""
    digest, now = spec_digest(snapshot.service), snapshot.timestamp
    known = list(entries) or from_revisions(before, snapshot.status)
    last = known[-1] if known else None
    if not (last and last.revisions == revisions and last.digest in (digest, "")):
        if last and last.outcome == Outcome.IN_PROGRESS:
            known[-1] = replace(last, outcome=Outcome.SUPERSEDED, ended=now)
        changes = _changes(last, snapshot) if last else ()
        known.append(Entry(last.number + 1 if last else 1, Outcome.IN_PROGRESS, now, changes=changes))
    if not known[-1].digest:
        known[-1] = _with_spec(known[-1], snapshot, digest, revisions)
    known[-1] = _with_outcome(known[-1], status, now)
    return known if known == entries else _bounded(known)


def from_revisions(children: Sequence[Object], status: Status) -> list[Entry]:
    """What the stored revisions tell where no history was kept. The spec's come last."""
    stored = {
        (role_of(each), revision_of(each)): each for each in children if each["kind"] == "ControllerRevision"
    }
    target = {role: revision for role in status.roles if (revision := status.pool(role).target_revision)}
    groups = [(status.last_good, Outcome.COMPLETED)]
    others = stored.keys() - status.last_good.items() - target.items()
    groups += [(dict([pool]), Outcome.SUPERSEDED) for pool in sorted(others)]
    groups += [(target, Outcome.IN_PROGRESS)] if target != status.last_good else []
    entries: list[Entry] = []
    for revisions, outcome in groups:
        if found := [stored[pool] for pool in revisions.items() if pool in stored]:
            started = max(each["metadata"].get("creationTimestamp", "") for each in found)
            entries.append(
                _described(Entry(len(entries) + 1, outcome, started, revisions=revisions), found[-1])
            )
    if entries and entries[-1].outcome == Outcome.IN_PROGRESS:
        entries[-1] = _with_outcome(entries[-1], status, "")
    return entries


def _described(entry: Entry, revision: Object) -> Entry:
    if not FrozenPool.can_read(revision["data"]):
        return entry
    engine = by_name(FrozenPool(revision["data"]).pod_template["spec"], "containers")[names.ENGINE]
    return replace(entry, engine_version=revision["data"].get("engineVersion", ""), image=engine["image"])


def _with_spec(entry: Entry, snapshot: Snapshot, digest: str, revisions: Mapping[str, str]) -> Entry:
    spec = msgspec.json.encode(snapshot.resource["spec"])
    return replace(
        entry,
        revisions=dict(revisions),
        engine_version=snapshot.service.engine_version,
        digest=digest,
        restarts=restart_annotations(snapshot.resource),
        spec=Raw(spec) if len(spec) <= MAX_BYTES else _NO_SPEC,
    )


def _with_outcome(entry: Entry, status: Status, now: str) -> Entry:
    failure = status.rollout.failure if status.rollout else None
    is_done = status.last_good == entry.revisions
    outcome = Outcome.ROLLED_BACK if failure else Outcome.COMPLETED if is_done else Outcome.IN_PROGRESS
    if outcome == entry.outcome:
        return entry
    reason, message = (failure.reason, failure.message) if failure else ("", "")
    ended = "" if outcome == Outcome.IN_PROGRESS else now
    return replace(entry, outcome=outcome, ended=ended, reason=reason, message=message)


def service_of(entry: Entry, resource: Object) -> Service | None:
    """The service as it was then. None if its spec is not known, or no longer has the resource's shape."""
    if not entry.has_spec:
        return None
    spec = msgspec.json.decode(entry.spec)
    engine = {
        "engineType": spec.get("engine", {}).get("type", EngineSpec().type),
        "engineVersion": entry.engine_version,
    }
    metadata = resource["metadata"] | {"annotations": entry.restarts}
    checked = check(resource | {"metadata": metadata, "spec": spec, "status": engine})
    return checked.service or checked.draft


def _changes(last: Entry, snapshot: Snapshot) -> tuple[str, ...]:
    earlier = service_of(last, snapshot.resource)
    return (
        tuple(each for each in changed_fields(earlier, snapshot.service) if each not in _SIZES)
        if earlier
        else ()
    )


def _bounded(entries: list[Entry]) -> list[Entry]:
    """The oldest go first. The one that a rollback would return to stays."""
    good = next((each for each in reversed(entries[:-1]) if each.outcome == Outcome.COMPLETED), None)
    for entry in entries[:-1]:
        if len(entries) <= MAX_ENTRIES and sum(len(each.spec) for each in entries) <= MAX_BYTES:
            break
        entries = [each for each in entries if each is not entry or each is good]
    return entries
