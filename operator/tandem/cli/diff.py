"""`tandem diff`: before an edit is merged, which pools it restarts, why, and on how many GPUs."""

import argparse
import asyncio
import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Final

from tandem.api.service import Service
from tandem.cli.colour import coloured
from tandem.cli.files import manifests
from tandem.cli.table import printable
from tandem.kube.objects import LAST_APPLIED, Key, Object, annotations, status_of
from tandem.plan.diff import compare
from tandem.validate.check import check

_API_KEYS: Final = {
    "added": "routers ask for an API key at once, so clients must already send one",
    "changed": "the old Secret's keys stay valid until its last pod is gone; keep the Secret until then",
    "removed": "routers stop asking for an API key; keep the old Secret until its last pod is gone",
}


class _Unusable(Exception):
    """An input that no answer can be given for."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", nargs="?", help="a file, a folder or -. Default: the cluster")
    parser.add_argument("new", metavar="NEW", help="a file, a folder or -")
    parser.add_argument("-R", "--recursive", action="store_true", help="also read the folders in a folder")
    parser.add_argument("-n", "--namespace", help="for services that state none. Default: the context's")
    parser.add_argument("--context", help="the kubeconfig's context to use")
    parser.add_argument("--kubeconfig", metavar="FILE", help="default: $KUBECONFIG, or ~/.kube/config")
    parser.add_argument("-o", "--output", choices=("text", "json"), default="text")
    parser.add_argument("--exit-code", action="store_true", help="exit with 1 if an engine would be stopped")


def run(args: argparse.Namespace) -> int:
    try:
        found = _between_files(args) if args.old else asyncio.run(_against_cluster(args))
    except _Unusable as error:
        print(f"tandem diff: {error}", file=sys.stderr)
        return 2
    for each in found:
        text = coloured(printable(list(_lines(each))), sys.stdout)
        print(json.dumps(each) if args.output == "json" else text)
    return int(args.exit_code and any(each["restarts"] or each["change"] == "delete" for each in found))


def _between_files(args: argparse.Namespace) -> list[Object]:
    if args.old == args.new == "-":
        raise _Unusable("only one of OLD and NEW can be standard input")
    old, new = _read(args.old, args.namespace, args, strict=False), _read(args.new, args.namespace, args)
    found = []
    for key in sorted(old.keys() | new.keys()):
        before = _service(old[key]) if key in old else None
        # A service that states no version keeps the one that it has.
        kept = before and {"engineType": before.spec.engine.type, "engineVersion": before.engine_version}
        found.append(compare(before, _service(new[key] | {"status": kept}) if key in new else None))
    return found


async def _against_cluster(args: argparse.Namespace) -> list[Object]:
    # Comparing two files should not wait for the Kubernetes client to load.
    from tandem.kube.client import Cluster, ClusterError
    from tandem.kube.kinds import INFERENCE_SERVICE

    try:
        cluster = await Cluster.connect(args.kubeconfig, args.context)
        try:
            new = _read(args.new, args.namespace or cluster.namespace, args)
            live = {key: await cluster.get(INFERENCE_SERVICE.path(*key)) for key in sorted(new)}
        finally:
            await cluster.close()
    except ClusterError as error:
        raise _Unusable(f"{error}; to compare with no cluster, give OLD and NEW") from error
    return [
        _with_live(new[key], raw) if raw else compare(None, _service(new[key])) for key, raw in live.items()
    ]


def _with_live(raw: Object, live: Object) -> Object:
    status = status_of(live)
    old, new = _service(live), _service(raw | {"status": status})
    # An apply leaves alone what it never stated, such as the annotations of `tandem restart`.
    applied = _last_applied(live)
    others = {key: value for key, value in old.annotations.items() if key not in annotations(applied)}
    new = replace(new, annotations={**others, **new.annotations})
    if not any("replicas" in (each.get("spec", {}).get("decode") or {}) for each in (raw, applied)):
        decode = new.spec.decode.model_copy(update={"replicas": old.spec.decode.replicas})
        new = replace(new, spec=new.spec.model_copy(update={"decode": decode}))
    return compare(old, new, live)


def _last_applied(live: Object) -> Object:
    try:
        applied = json.loads(annotations(live).get(LAST_APPLIED, ""))
    except ValueError:
        applied = None
    return applied if isinstance(applied, dict) and "metadata" in applied else {"metadata": {}}


def _read(
    source: str, namespace: str | None, args: argparse.Namespace, strict: bool = True
) -> dict[Key, Object]:
    """Without `strict` a spec may break rules, as the old side of its own fix does."""
    loaded = manifests.load([source], namespace, args.recursive)
    errors = [each for each in loaded.findings if each.severity == "error" and (strict or not each.service)]
    if errors:
        manifests.report(errors)
        raise _Unusable(f"{source} has errors")
    found = {}
    for manifest in (each for each in loaded.manifests if not each.is_endpoint):  # it has no engines
        raw = manifest.document.value
        stated = raw["metadata"].get("namespace") or namespace or "default"
        key = Key(str(stated), str(manifest.name))
        if key in found:
            raise _Unusable(f"{source} holds {key} twice; keep one")
        found[key] = raw | {"metadata": raw["metadata"] | {"namespace": stated}}
    return found


def _service(raw: Object) -> Service:
    """One that the operator refuses can still be compared, if each of its fields has its shape."""
    checked = check(raw)
    if service := checked.service or checked.draft:
        return service
    raise _Unusable(f"{raw['metadata']['name']}: {checked.errors[0]}")


def _lines(found: Object) -> Iterator[str]:
    gpus, restarts = found["gpus"], found["restarts"]
    title = f"{found['namespace']}/{found['name']}"
    if found["change"] in ("create", "delete"):
        yield f"{title}: is {found['change']}d, with {max(gpus.values())} GPUs"
        return
    summary = f"restarts {' and '.join(restarts)}" if restarts else "restarts no engine"
    yield f"{title}: {'no change' if found['change'] == 'none' else summary}"
    if state := {"rolledBack": "was rolled back", "underWay": "is still rolling out"}.get(
        found.get("rollout", "")
    ):
        yield f"  the cluster's spec {state}; see tandem status"
    for role, counts in found["replicas"].items():
        if None in counts.values():
            yield f"  {role} is {'added' if counts['old'] is None else 'removed'}"
        elif counts["old"] != counts["new"]:
            yield f"  {role} goes from {counts['old']} to {counts['new']} replicas"
        if role in restarts:
            yield f"  {role} restarts for {', '.join(restarts[role])}"
    if found["newKvKey"]:
        yield "  the KV key changes: old and new pods are never paired, and caches start empty"
    if "canaryPercent" in found:
        yield f"  it holds first as a canary, with {found['canaryPercent']}% of new conversations"
    if found["routersRestart"]:
        yield "  routers are replaced, one at a time"
    if "apiKeys" in found:
        yield f"  {_API_KEYS[found['apiKeys']]}"
    if found["otherChanges"]:
        yield f"  no engine restarts for {', '.join(found['otherChanges'])}"
    if any(gpus.values()) and (restarts or gpus["old"] != gpus["new"]):
        yield f"  GPUs: {gpus['old']} before, {gpus['new']} after, {found['extraGpus']} extra in between"
    if restarts:
        yield f"  with spare GPUs: {_outlook(found['withRoom'], found['replicas'])}"
        yield f"  with none: {_outlook(found['withoutRoom'], found['replicas'])}"


def _outlook(outlook: Object, replicas: Mapping[str, Object]) -> str:
    if outlook["stalls"]:
        return "it stalls, and the old pods go on serving; see rollout.maxUnavailable"
    if outlook["outage"]:
        return "AN OUTAGE, until a new replica has loaded"
    dips = [
        f"{role} down to {fewest} of {replicas[role]['new']}"
        for role, fewest in outlook["fewestReplicas"].items()
        if fewest < min(replicas[role]["old"] or 0, replicas[role]["new"])
    ]
    return ", ".join(["no outage", *dips] if dips else ["no outage, and no loss of capacity"])
