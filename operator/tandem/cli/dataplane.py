"""The flags and the start-up that `tandem router` and `tandem sidecar` share."""

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

import uvloop

from tandem.proxy import logs
from tandem.proxy.base import Proxy
from tandem.proxy.runtime import Options
from tandem.state import INFERENCE_PORT, Settings
from tandem.units import seconds

_DURATION = r"0|([0-9]+(\.[0-9]+)?(ms|s|m|h))+"  # the resource's, without its limits on length
DEFAULTS = Settings()


def duration(text: str) -> float:
    if not re.fullmatch(_DURATION, text):
        raise argparse.ArgumentTypeError(f"{text!r} is no duration; write 30s, 5m or 1h30m")
    return seconds(text)


def timeout(text: str) -> float:
    if not (length := duration(text)):
        raise argparse.ArgumentTypeError("must be longer than 0")
    return length


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number")
    return int(text)


def address(text: str) -> tuple[str, int]:
    try:
        url = urlsplit(f"//{text.strip()}")
        port = INFERENCE_PORT if url.port is None else url.port
        if url.netloc and url.netloc == text.strip() and "@" not in text and 0 < port < 65535:
            return (url.hostname or "").encode("idna").decode(), port
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is no address; write HOST:PORT, or [::1]:PORT for IPv6")


def peer(text: str) -> tuple[str, int]:
    host, port = address(text)
    return host or "127.0.0.1", port


def peers(text: str) -> tuple[tuple[str, int], ...]:
    return tuple(map(peer, text.split(",")))


def configure(parser: argparse.ArgumentParser, members: argparse._ActionsContainer | None = None) -> None:
    """`members` is the group for that flag, if it has one."""
    add = parser.add_argument
    add(
        "--listen",
        type=address,
        default=("", INFERENCE_PORT),
        metavar="HOST:PORT",
        help="no host means every interface; the admin port is the next one (default: :8000)",
    )
    (members or parser).add_argument(
        "--members",
        type=peers,
        default=(),
        metavar="NAME|HOST:PORT,...",
        help="the service's sidecars, as DNS names or addresses",
    )
    add("--service-uid", default="", metavar="UID", help="members that report another are ignored")
    add("--pod", default="", metavar="NAME", help="this pod's name, for /state")
    add("--prefill-service", default="", metavar="NAME", help="in a header, this name means any prefill")
    add(
        "--api-keys",
        type=Path,
        metavar="FILE",
        help="a key or a # comment on each line; re-read while running",
    )
    add(
        "--other-api-keys",
        type=Path,
        metavar="DIR",
        help="the key files of other revisions; keyFiles in the settings says which are in force",
    )
    add("--settings", type=Path, metavar="FILE", help="JSON, re-read while running; flags win over it")
    add(
        "--stall-timeout",
        type=timeout,
        metavar=f"{DEFAULTS.stall_timeout:g}s",
        help="no progress for this long: out of rotation",
    )
    add(
        "--drain-timeout",
        type=duration,
        metavar=f"{DEFAULTS.drain_timeout:g}s",
        help="the longest wait for work in flight",
    )
    add(
        "--request-timeout",
        type=timeout,
        metavar=f"{DEFAULTS.request_timeout:g}s",
        help="the longest request",
    )
    add(
        "--max-request-size",
        type=count,
        metavar="BYTES",
        help=f"the largest body (default: {DEFAULTS.max_request_size >> 20} MiB)",
    )


def options(args: argparse.Namespace, **more_settings: object) -> Options:
    flags = {name: getattr(args, name, None) for name in Settings.__struct_fields__} | more_settings
    return Options(
        listen=args.listen,
        members=args.members,
        service_uid=args.service_uid,
        pod=args.pod,
        prefill_service=args.prefill_service,
        settings=args.settings,
        overrides={name: value for name, value in flags.items() if value is not None},
        api_keys=args.api_keys,
        other_api_keys=args.other_api_keys,
    )


def run(build: Callable[[], Proxy]) -> int:
    logs.configure()
    try:
        uvloop.run(build().main())
    except (OSError, ValueError) as error:
        print(f"tandem: {error}", file=sys.stderr)
        return 1
    return 0
