"""The `tandem` program. A subcommand is imported only when it runs, so a sidecar stays small."""

import argparse
import importlib
import keyword
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tandem import __version__
from tandem.cli.commands import COMMANDS, FOR_PODS, OVERVIEW

_KUBECTL_FLAGS = ("-n", "--namespace", "--context", "--kubeconfig")


def main(argv: Sequence[str] | None = None) -> int:
    if "_ARGCOMPLETE" in os.environ:
        from tandem.cli import completion

        completion.answer_shell()
    words = command_first(sys.argv[1:] if argv is None else argv)
    program = "kubectl tandem" if Path(sys.argv[0]).name == "kubectl-tandem" else "tandem"
    parser = parser_for(words[0] if words else "", program)
    if not words:
        parser.print_help(sys.stderr)
        return 2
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


def parser_for(chosen: str, program: str = "tandem") -> argparse.ArgumentParser:
    """A parser that lists every command, and knows the arguments of the chosen one."""

    def with_examples(lines: Sequence[str]) -> str | None:
        text = "".join(f"\n  {line}" for line in lines)
        return f"examples:{text.replace('tandem ', f'{program} ')}" if lines else None

    for_pods = "".join(f"\n    {name:<12}{summary}" for name, (summary, *_) in FOR_PODS.items())
    as_written = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        program,
        description="Serve LLMs on Kubernetes.",
        epilog=f"commands that pods run:{for_pods}\n\n{with_examples(OVERVIEW)}",
        formatter_class=as_written,
    )
    parser.add_argument("--version", action="version", version=f"tandem {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, (summary, *examples) in COMMANDS.items():
        listed: dict[str, Any] = {} if name in FOR_PODS else {"help": summary}
        command = commands.add_parser(
            name,
            **listed,
            description=summary,
            epilog=with_examples(examples),
            formatter_class=as_written,
            allow_abbrev=False,
        )
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name}{'_' * keyword.iskeyword(name)}")
            module.configure(command)
            command.set_defaults(run=module.run)
    return parser


def command_first(words: Sequence[str]) -> list[str]:
    """kubectl takes its own flags before the command too, as in `tandem -n llm status qwen`."""
    at = 0
    while at < len(words) and words[at].partition("=")[0] in _KUBECTL_FLAGS:
        at += 1 if "=" in words[at] else 2
    return [*words[at : at + 1], *words[:at], *words[at + 1 :]]
