"""`tandem status`."""

import argparse
import asyncio
import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Final

from tandem.api.status import ConditionType
from tandem.cli.cluster import endpoint_report, listing, remote, target
from tandem.cli.cluster.report import report
from tandem.cli.colour import coloured
from tandem.cli.table import page, table
from tandem.kube.client import Cluster, ClusterError
from tandem.kube.objects import Key, Object
from tandem.plan.latency.advice import shown
from tandem.plan.observe import reasons
from tandem.plan.observe.kv_transfer import size
from tandem.state import AdapterPhase, Verdict

INTERVAL: Final = 2.0
_CLEAR_SCREEN: Final = "\x1b[H\x1b[2J"


def configure(parser: argparse.ArgumentParser) -> None:
    target.configure(parser, needs_name=False)
    parser.add_argument("-A", "--all-namespaces", action="store_true", help="with no name: list them all")
    parser.add_argument("-w", "--watch", action="store_true", help="show each change, until Ctrl-C")


def run(args: argparse.Namespace) -> int:
    if args.name and args.all_namespaces:
        print("tandem status: -A lists services; leave out the name, or use -n", file=sys.stderr)
        return 2
    try:
        asyncio.run(_run(args))
    except ClusterError as error:
        print(f"tandem status: {error}", file=sys.stderr)
        return 1
    return 0


async def _run(args: argparse.Namespace) -> None:
    last = ""
    async with target.connected(args) as (cluster, key):
        while True:
            try:
                namespace = None if args.all_namespaces else key.namespace
                found = await (_read(cluster, key) if key.name else listing.read_all(cluster, namespace))
                text = _formatted(found, args)
            except ClusterError as error:
                # A watch rides out a lost connection, but not a deletion or a refusal.
                if not last or 400 <= error.status < 429:
                    raise
                print(f"tandem status: {error}", file=sys.stderr)
                text = last
            if text != last:
                if args.watch and args.output == "text":
                    print(_CLEAR_SCREEN if sys.stdout.isatty() else "---\n" if last else "", end="")
                print(last := text, flush=True)
            if not args.watch:
                return
            await asyncio.sleep(INTERVAL)


async def _read(cluster: Cluster, key: Key) -> Object:
    try:
        service, pods = await remote.read_service(cluster, key)
    except ClusterError as error:
        if error.status == 404:
            with contextlib.suppress(ClusterError):  # the user may have no right to endpoints
                if endpoint := await endpoint_report.read_endpoint(cluster, key):
                    return endpoint
        raise
    return report(service, pods, await remote.read_routers(cluster, pods))


def _formatted(found: Object, args: argparse.Namespace) -> str:
    if args.output == "json":
        return json.dumps(found, indent=None if args.watch else 2)
    show = listing.as_text if "items" in found else endpoint_report.as_text if "models" in found else as_text
    return coloured(show(found), sys.stdout)


def as_text(found: Object) -> str:
    sections = [list(_summary(found)), _pools(found), _pods(found), _pairs(found), _latency(found)]
    return page([*sections, _canary(found), _adapters(found)], found["problems"], found["warnings"])


def _summary(found: Object) -> Iterator[str]:
    engine = " ".join(filter(None, (found["engine"], found["engineVersion"])))
    yield "  ".join(
        filter(None, (f"{found['namespace']}/{found['name']}", found["model"], engine, found["url"]))
    )
    for entry in found["conditions"]:
        words = entry.get("reason", "")
        if entry["type"] == ConditionType.KV_TRANSFER and words == reasons.PROVEN:
            words = entry.get("message", "")
        yield f"  {entry['type']:<12} {entry['status']:<8} {words if words != entry['type'] else ''}".rstrip()


def _pools(found: Object) -> list[str]:
    rows = []
    for role, pool in found["pools"].items():
        revisions = dict.fromkeys(filter(None, (pool.get("currentRevision"), pool.get("targetRevision"))))
        rows.append((role, f"{pool['ready']}/{pool['wanted']}", pool["updated"], " -> ".join(revisions)))
    return table(("POOL", "READY", "UPDATED", "REVISION"), rows) if rows else []


def _pods(found: Object) -> list[str]:
    rows = [
        (
            *(pod.get(key) for key in ("name", "state", "restarts", "inflight", "running", "waiting")),
            f"{pod['kvUsage']:.0%}" if "kvUsage" in pod else None,
            pod["node"],
        )
        for pod in found["pods"]
    ]
    return (
        table(("POD", "STATE", "RESTARTS", "INFLIGHT", "RUNNING", "WAITING", "KV", "NODE"), rows)
        if rows
        else []
    )


def _pairs(found: Object) -> list[str]:
    if not found["pairs"]:
        return []
    cells = {(pair["prefill"], pair["decode"]): _cell(pair) for pair in found["pairs"]}
    prefills, decodes = (
        [pod["name"] for pod in found["pods"] if pod["role"] == role] for role in ("prefill", "decode")
    )
    # A pod's last five characters tell it from the rest of its pool.
    header = ["PREFILL \\ DECODE", *(f"...{decode[-6:]}" for decode in decodes)]
    return table(header, [[prefill, *(cells.get((prefill, d)) for d in decodes)] for prefill in prefills])


def _cell(pair: Object) -> str:
    if pair["verdict"] == Verdict.PROVEN and pair["bytes"] and pair["seconds"] > 0:
        return f"proven {size(pair['bytes'] / pair['seconds'])}/s"
    return "BROKEN" if pair["verdict"] == Verdict.BROKEN else str(pair["verdict"])


def _latency(found: Object) -> list[str]:
    if "latency" not in found:
        return []
    latency, rows = found["latency"], []
    means = {name: shown(seconds) for name, seconds in latency["meanSeconds"].items()}
    parts = {"firstToken": ("queue", "prefill", "transfer"), "perToken": ("decode",)}
    for name, stated in latency["targets"].items():
        spent = ", ".join(f"{part} {means[part]}" for part in parts[name] if part in means)
        met = "no streams lately" if stated["met"] is None else f"{stated['met']:.0%}"
        rows.append((name, shown(stated["seconds"]), met, means.get(name), spent or None))
    advice = [f"  - {line}" for line in latency["advice"]]
    return [*table(("LATENCY", "TARGET", "MET", "MEAN", "OF A REQUEST"), rows), *advice]


def _canary(found: Object) -> list[str]:
    canary = found.get("canary", {})
    if "canary" not in canary:
        return []
    shares = {"stable": 100 - canary["percent"], "canary": canary["percent"]}
    measures = ("firstTokenSeconds", "perTokenSeconds", "unstreamedSeconds")
    rows = [
        (
            *(name, f"{share}%", canary[name]["requests"], canary[name]["errors"]),
            *(shown(canary[name][each]) if each in canary[name] else None for each in measures),
        )
        for name, share in shares.items()
    ]
    return table(("SIDE", "SHARE", "REQUESTS", "ERRORS", "FIRST TOKEN", "PER TOKEN", "UNSTREAMED"), rows)


def _adapters(found: Object) -> list[str]:
    phases = (AdapterPhase.LOADED, AdapterPhase.LOADING, AdapterPhase.FAILED)
    rows = [
        (each["name"], *(len(each.get(phase, ())) for phase in phases)) for each in found.get("adapters", ())
    ]
    return table(("ADAPTER", "LOADED", "LOADING", "FAILED"), rows) if rows else []
