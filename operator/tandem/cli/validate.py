"""`tandem validate`: exit 0, or 1 with every fault and its field path."""

import argparse

from tandem.cli import manifests


def configure(parser: argparse.ArgumentParser) -> None:
    manifests.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    loaded = manifests.load(args.files)
    for file, service in loaded.services:
        print(f"{file}: {service.name} is valid")
    return 0 if loaded.valid else 1
