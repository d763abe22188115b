"""`tandem schema`: the resource's JSON Schema."""

import argparse
import json

from tandem.api import editor


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def run(args: argparse.Namespace) -> int:
    print(json.dumps(editor.schema(), indent=2))
    return 0
