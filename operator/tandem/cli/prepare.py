"""`tandem prepare`: an init container, for an engine whose files must be made from those in its image."""

import argparse
import importlib
import sys
from pathlib import Path

from tandem import engines


def configure(parser: argparse.ArgumentParser) -> None:
    names = sorted(file.parent.name for file in Path(engines.__path__[0]).glob("*/prepare.py"))
    parser.add_argument("--engine", choices=names, required=True)
    parser.add_argument("--plan", type=Path, required=True, metavar="FILE", help="what to make")
    parser.add_argument(
        "--folder", type=Path, required=True, metavar="DIR", help="holds the image's files, and the result"
    )


def run(args: argparse.Namespace) -> int:
    module = importlib.import_module(f"{engines.__name__}.{args.engine}.prepare")
    try:
        module.prepare(args.plan.read_text(), args.folder)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
