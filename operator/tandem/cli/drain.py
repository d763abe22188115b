"""`tandem drain`: the sidecar's preStop hook. A file, since the admin port is open to the network."""

import argparse
import sys
from pathlib import Path

from tandem.state import DRAIN_MARKER


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--run-dir", type=Path, required=True, metavar="DIR", help="the sidecar's --run-dir")


def run(args: argparse.Namespace) -> int:
    try:
        (args.run_dir / DRAIN_MARKER).touch()
    except OSError as error:
        print(f"tandem: {error}", file=sys.stderr)
        return 1
    return 0
