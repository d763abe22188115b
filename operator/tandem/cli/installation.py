"""Flags for the settings that an installation applies to every service: registry mirror and monitoring."""

import argparse
import re
from typing import Final

from tandem.api.base import KEY_NAME, QUALIFIED_NAME
from tandem.render.monitor import Monitoring

_PREFIX: Final = re.compile(r"[A-Za-z0-9][-A-Za-z0-9.]*(:[0-9]+)?(/[a-z0-9]+([-._]+[a-z0-9]+)*)*")
_LABEL: Final = re.compile(f"{QUALIFIED_NAME}=({KEY_NAME})?")


def add_registry_prefix(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--registry-prefix",
        type=_prefix,
        default="",
        metavar="HOST[/PATH]",
        help="a mirror, put before each default engine image",
    )


def add_monitoring(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pod-monitors",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="give each service a PodMonitor, where that kind exists (default: yes)",
    )
    parser.add_argument(
        "--pod-monitor-label",
        type=_label,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a label for them; may be repeated",
    )


def monitoring(args: argparse.Namespace) -> Monitoring:
    return Monitoring(args.pod_monitors, dict(args.pod_monitor_label))


def _prefix(text: str) -> str:
    if text and not _PREFIX.fullmatch(text.removesuffix("/")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a prefix such as mirror.example.com/cache")
    return text.removesuffix("/")


def _label(text: str) -> tuple[str, str]:
    if not _LABEL.fullmatch(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a label such as release=prometheus")
    key, _, value = text.partition("=")
    return key, value
