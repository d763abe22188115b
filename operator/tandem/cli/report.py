"""`tandem report`: one archive for a bug report."""

import argparse
import asyncio
import io
import json
import sys
import tarfile
import time
from collections.abc import Awaitable
from pathlib import Path
from typing import Final, TypeVar

from tandem import __version__
from tandem.api import names
from tandem.cli import status
from tandem.cli.cluster import remote, target
from tandem.cli.cluster.redaction import Redactor, own_log_lines
from tandem.cli.cluster.report import report
from tandem.cli.table import printable
from tandem.kube.client import Cluster, ClusterError
from tandem.kube.kinds import EVENT, POD
from tandem.kube.objects import Key, Object, is_ready, key_of, name_of, role_of

T = TypeVar("T")

_MAX_LOGS: Final = 32
_LOG_QUERY: Final = {"tailLines": "2000", "limitBytes": str(2 << 20)}


def configure(parser: argparse.ArgumentParser) -> None:
    target.configure(parser)
    parser.add_argument("--file", type=Path, help="the archive to write. Default: NAME-report-TIME.tar.gz")


def run(args: argparse.Namespace) -> int:
    path = args.file or Path(f"{args.name}-report-{time.strftime('%Y%m%d-%H%M%S')}.tar.gz")
    missing: list[str] = []
    try:
        files = asyncio.run(_gather(args, missing))
        _write(path, f"{args.name}-report", files)
    except (ClusterError, OSError) as error:
        print(f"tandem report: {error}", file=sys.stderr)
        return 1
    lines = [f"Wrote {path}. Read it before you share it.", *(f"  Left out: {line}" for line in missing)]
    done = {"file": str(path), "files": list(files), "missing": missing}
    print(json.dumps(done) if args.output == "json" else printable(lines))
    return 0


async def _gather(args: argparse.Namespace, missing: list[str]) -> dict[str, str]:
    async def optional(what: str, reading: Awaitable[T]) -> T | None:
        try:
            return await reading
        except ClusterError as error:
            missing.append(f"{what}: {error}")
            return None

    async with target.connected(args) as (cluster, key):
        service, pods = await remote.read_service(cluster, key)
        shown = report(service, pods, await remote.read_routers(cluster, pods))
        events = await optional("events", _events(cluster, key, pods))
        version = await optional("the version of Kubernetes", cluster.get("/version"))
        chosen = sorted(pods, key=is_ready)[:_MAX_LOGS]
        logs = await asyncio.gather(*(optional(f"the log of {name_of(p)}", _log(cluster, p)) for p in chosen))
    if len(pods) > len(chosen):
        missing.append(f"the logs of {len(pods) - len(chosen)} more pods")
    about = {"tandem": __version__, "kubernetes": (version or {}).get("gitVersion"), "missing": missing}
    redactor = Redactor()
    objects = {"about": about, "service": service, "pods": pods, "events": events or [], "status": shown}
    files = {f"{name}.json": json.dumps(redactor.object(each), indent=2) for name, each in objects.items()}
    files["status.txt"] = status.as_text(json.loads(files["status.json"]))
    files |= {f"logs/{name_of(pod)}.log": log for pod, log in zip(chosen, logs, strict=True) if log}
    return {name: redactor.text(text) for name, text in files.items()}


async def _events(cluster: Cluster, key: Key, pods: list[Object]) -> list[Object]:
    ours = {key.name, *map(name_of, pods)}
    ours |= {owner["name"] for pod in pods for owner in pod["metadata"].get("ownerReferences", ())}
    pages = cluster.pages(EVENT.path(key.namespace), {})
    return [
        each async for page in pages for each in page["items"] if each["involvedObject"].get("name") in ours
    ]


async def _log(cluster: Cluster, pod: Object) -> str:
    """Never the engine's, which may hold prompts."""
    container = names.ROUTER if role_of(pod) == names.ROUTER else names.SIDECAR
    log = await cluster.get_text(f"{POD.path(*key_of(pod))}/log", {"container": container, **_LOG_QUERY})
    return "\n".join(own_log_lines(log))


def _write(path: Path, folder: str, files: dict[str, str]) -> None:
    with tarfile.open(path, "x:gz") as archive:
        for name, text in files.items():
            entry, data = tarfile.TarInfo(f"{folder}/{name}"), f"{text}\n".encode()
            entry.size, entry.mtime = len(data), int(time.time())
            archive.addfile(entry, io.BytesIO(data))
