"""`tandem sidecar`."""

import argparse
from pathlib import Path

from tandem.cli import dataplane
from tandem.cli.dataplane import DEFAULTS, count, duration, timeout
from tandem.engines import wire
from tandem.proxy.base import Proxy
from tandem.proxy.runtime import Options
from tandem.proxy.sidecar.app import Sidecar
from tandem.proxy.sidecar.multinode.worker import Worker
from tandem.proxy.sidecar.options import GroupOptions, PodOptions
from tandem.state import ENGINE_PORT, PoolSettings

_TASKS = ("generate", "embed", "score", "classify", "transcribe")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--engine", choices=wire.names(), required=True)
    add(
        "--engine-option",
        type=_key_and_value,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="how the engine was started; docs/internals/handoffs.md has the keys",
    )
    add("--role", choices=["prefill", "decode"], default="decode")
    add(
        "--upstream",
        type=_upstream,
        default=("127.0.0.1", ENGINE_PORT),
        metavar="HOST:PORT",
        help="the engine (default: 127.0.0.1:8200)",
    )
    dataplane.configure(parser)
    add(
        "--startup-timeout",
        type=timeout,
        metavar=f"{DEFAULTS.startup_timeout:g}s",
        help="no first token for this long: restart",
    )
    add(
        "--restart-after",
        type=duration,
        metavar=f"{DEFAULTS.restart_after:g}s",
        help="no progress for this long: restart; 0: never",
    )
    add(
        "--max-queue",
        type=count,
        metavar="N",
        help=f"waiting requests beyond this get 429 (default: {DEFAULTS.decode.max_queue})",
    )
    add("--max-sequences", type=count, metavar="N", help="how many requests the engine runs at once")
    add("--task", choices=_TASKS, default="generate", help="what the engine is probed with")
    add(
        "--model", default="", metavar="NAME", help="the name that the engine serves, which aliases stand for"
    )
    add(
        "--adapter",
        action="append",
        default=[],
        metavar="NAME",
        help="an adapter that the engine was started with; routers send its requests only here",
    )
    add(
        "--raw-embeddings",
        choices=["allow", "refuse"],
        help="tensors in place of images or audio (default: refuse on a decode that has --members)",
    )
    add("--kv-key", default="", metavar="KEY", help="only engines with the same key are paired")
    add("--revision", default="", metavar="HASH", help="the pool's revision, for /state")
    add("--lease", type=timeout, default=30.0, metavar="30s", help="how long prefill holds its blocks")
    add(
        "--run-dir",
        type=Path,
        metavar="DIR",
        help="shared with the engine, for the restart and drain markers",
    )
    add("--nodes", type=count, default=1, metavar="N", help="the pods of this replica")
    add("--node-rank", type=count, default=0, metavar="N", help="this pod's number among them; 0 leads")
    add("--replica", default="", metavar="NAME", help="what those pods have in common")
    add(
        "--group",
        type=dataplane.peers,
        default=(),
        metavar="NAME|HOST:PORT,...",
        help="their sidecars, as DNS names or addresses",
    )


def _upstream(text: str) -> tuple[str, int]:
    """In `$(POD_IP):8200`, the kubelet puts no brackets around an IPv6 address."""
    host, _, port = text.rpartition(":")
    return dataplane.peer(f"[{host}]:{port}" if ":" in host and "[" not in host else text)


def _key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def run(args: argparse.Namespace) -> int:
    queue = None if args.max_queue is None else PoolSettings(args.max_queue)
    pod = PodOptions(
        engine=args.engine,
        role=args.role,
        upstream=args.upstream,
        task=args.task,
        model=args.model,
        adapters=tuple(args.adapter),
        allows_raw_embeddings=args.raw_embeddings and args.raw_embeddings == "allow",
        kv_key=args.kv_key,
        revision=args.revision,
        lease=args.lease,
        max_sequences=args.max_sequences,
        run_dir=args.run_dir,
        engine_options=dict(args.engine_option),
    )
    return dataplane.run(lambda: _build(args, dataplane.options(args, **{args.role: queue}), pod))


def _build(args: argparse.Namespace, options: Options, pod: PodOptions) -> Proxy:
    if args.node_rank >= args.nodes:
        raise ValueError(f"--node-rank {args.node_rank} must be below --nodes {args.nodes}")
    if args.nodes == 1:
        return Sidecar(options, pod)
    if not (args.replica and args.group and args.run_dir):
        raise ValueError("--nodes above 1 needs --replica, --group and --run-dir")
    group = GroupOptions(args.replica, args.nodes, args.node_rank, args.group, args.run_dir)
    return Worker(options, pod, group) if group.rank else Sidecar(options, pod, group)
