"""`tandem router`."""

import argparse

from tandem.cli import dataplane
from tandem.proxy.router.app import Router


def configure(parser: argparse.ArgumentParser) -> None:
    dataplane.configure(parser, members_required=True)
    parser.add_argument(
        "--policy", choices=["prefix", "leastLoad"], help=f"default: {dataplane.DEFAULTS.policy}"
    )
    parser.add_argument(
        "--min-prompt-tokens",
        type=dataplane.count,
        metavar="N",
        help="fewer uncached tokens than this are computed on decode, and others on prefill "
        "(default: whichever is sooner)",
    )


def run(args: argparse.Namespace) -> int:
    options = dataplane.options(args, always_hand_off=True if args.min_prompt_tokens == 0 else None)
    return dataplane.run(lambda: Router(options))
