"""`tandem router`."""

import argparse

from tandem.cli import dataplane
from tandem.proxy.router.app import Router


def configure(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    dataplane.configure(parser, members=source)
    source.add_argument(
        "--endpoint",
        action="store_true",
        help="pass requests on by their model, to the services in --settings",
    )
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
    if args.endpoint:
        from tandem.proxy.endpoint.app import Endpoint  # a service's router saves the memory

        return dataplane.run(lambda: Endpoint(options))
    return dataplane.run(lambda: Router(options))
