"""Sizes two pools for latency targets on Azure's trace, in virtual time. Exits with 1 on a miss."""

import argparse
import sys
from itertools import groupby, pairwise
from pathlib import Path

from bench.scaling import azure, hindsight
from bench.scaling.autoscaled import autoscaled
from bench.scaling.service import ROLES, Hardware, Outcome
from sandbox.process import SandboxError
from tandem.state import Targets

_MAX_COST = 1.25


def _reversals(outcome: Outcome) -> int:
    """How often a pool grew after it had shrunk."""
    count = 0
    for role in ROLES:
        sizes = [size for size, _ in groupby(each[role] for each in outcome.sizes)]
        grows = [after > before for before, after in pairwise(sizes)]
        count += sum(after and not before for before, after in pairwise(grows))
    return count


def main() -> int:
    cli = argparse.ArgumentParser(prog="python -m bench.scaling", description=__doc__)
    cli.add_argument("--traces", type=Path, required=True, metavar="FOLDER", help=f"where {azure.FILE} is")
    cli.add_argument("--minutes", type=float, default=120, help="default: 120")
    cli.add_argument("--load", type=float, default=2, help="times the recorded rate, at first (default: 2)")
    cli.add_argument("--speed", type=float, default=1, help="of the trace's own swings (default: 1)")
    cli.add_argument("--first-token", type=float, default=2, metavar="SECONDS", help="default: 2")
    cli.add_argument("--per-token", type=float, default=0.05, metavar="SECONDS", help="default: 0.05")
    cli.add_argument(
        "--start", type=float, default=180, metavar="SECONDS", help="of a replica (default: 180)"
    )
    args = cli.parse_args()
    targets, hardware = Targets(args.first_token, args.per_token), Hardware(start_seconds=args.start)
    try:
        requests = azure.ramped(
            azure.read(args.traces / azure.FILE), args.minutes * 60, args.load, args.speed
        )
        best = hindsight.best_schedule(requests, targets, hardware)
    except (SandboxError, ValueError) as error:
        cli.exit(2, f"{error}\n")
    outcomes = {
        "Best in hindsight": best,
        "With targets": autoscaled(requests, targets, hardware, best.sizes[0]),
        "Without": autoscaled(requests, targets, hardware, best.sizes[0], knows_targets=False),
    }
    print(f"{len(requests):,} requests\n")
    print("| Scaler | Meet both | GPU-hours | Of the best | Prefill : decode, first and last | Regrew |")
    print("| --- | --: | --: | --: | --- | --: |")
    for name, outcome in outcomes.items():
        early, late = (outcome.sizes[len(outcome.sizes) * tenths // 10] for tenths in (2, 9))
        print(
            f"| {name} | {outcome.share(targets):.1%} | {outcome.replica_seconds / 3600:.1f} "
            f"| {outcome.replica_seconds / best.replica_seconds:.2f}x "
            f"| {early['prefill']} : {early['decode']}, {late['prefill']} : {late['decode']} "
            f"| {_reversals(outcome)} |"
        )
    own = outcomes["With targets"]
    return int(own.share(targets) < 0.9 or own.replica_seconds > _MAX_COST * best.replica_seconds)


if __name__ == "__main__":
    sys.exit(main())
