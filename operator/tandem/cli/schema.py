"""`tandem schema`: the resource's JSON Schema."""

import argparse
import json

from tandem.api import editor


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Save it, and begin a manifest with: # yaml-language-server: $schema=PATH"


def run(args: argparse.Namespace) -> int:
    print(json.dumps(editor.schema(), indent=2))
    return 0
