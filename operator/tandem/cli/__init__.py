"""The `tandem` program. A subcommand is imported only when it runs, so a sidecar stays small."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from tandem import __version__

# Each is a module here with `configure(parser)` and `run(args) -> int`.
COMMANDS = {
    "validate": "check InferenceService files, offline",
    "render": "print the objects that an InferenceService becomes, offline",
    "diff": "say which pools an edit restarts, why, and on how many GPUs",
    "schema": "print the resource's JSON Schema, for editors",
    "status": "show a service's pools, pods, KV pairs and problems",
    "verify": "run a KV hand-off now and print what moved",
    "restart": "roll a service's engines, or retry a failed rollout",
    "operator": "run the controller",
    "router": "run a router",
    "sidecar": "run an engine's sidecar",
    "prepare": "make an engine's files at the start of its pod",
    "drain": "tell the sidecar of this pod to start draining",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="tandem", description="Serve LLMs on Kubernetes.")
    parser.add_argument("--version", action="version", version=f"tandem {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(words)
    try:
        code = int(args.run(args))
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # as in `tandem render | head`; Python would flush again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
