"""`tandem history`: a service's past rollouts."""

import argparse
from typing import Final

import msgspec

from tandem.cli.cluster import remote, target
from tandem.cli.table import page, table
from tandem.kube.objects import Object

_MAX_CHANGES: Final = 3  # in a row of the table


def configure(parser: argparse.ArgumentParser) -> None:
    target.configure(parser)


def run(args: argparse.Namespace) -> int:
    return target.show("history", args, _read(args), _as_text)


async def _read(args: argparse.Namespace) -> Object:
    async with target.connected(args) as (cluster, key):
        entries = await remote.read_history(cluster, await remote.get_service(cluster, key))
    items = msgspec.json.decode(msgspec.json.encode(entries))
    return {"name": key.name, "namespace": key.namespace, "entries": items}


def _as_text(found: Object) -> str:
    entries = found["entries"]
    if not entries:
        return f"{found['namespace']}/{found['name']} has not been rolled out yet"
    rows = [
        (
            each["number"],
            each["started"],
            _outcome(each),
            " ".join(each["revisions"].values()),
            _changes(each),
        )
        for each in entries
    ]
    causes = [f"{each['number']}: {each['message']}" for each in entries if each.get("message")]
    return page([table(("N", "STARTED", "OUTCOME", "REVISIONS", "CHANGED"), rows), causes], (), ())


def _outcome(entry: Object) -> str:
    return f"{entry['outcome']} ({entry['reason']})" if entry.get("reason") else str(entry["outcome"])


def _changes(entry: Object) -> str:
    if "spec" not in entry:
        return f"spec not recorded; it ran {entry['image']}" if "image" in entry else "spec not recorded"
    names = [
        "restart" if each.startswith("metadata.") else each.removeprefix("spec.")
        for each in entry.get("changes", ())
    ]
    more = f" and {len(names) - _MAX_CHANGES} more" if len(names) > _MAX_CHANGES else ""
    return ", ".join(names[:_MAX_CHANGES]) + more
