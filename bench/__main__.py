"""Measures Tandem beside its peers. Exits with 1 if a target is missed, and 2 if a trial could not run."""

import argparse
import json
import os
import platform
import random
import shutil
import signal
import sys
from collections import deque
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from bench import install, report
from bench.contenders import BASELINE_PREFIX, TANDEM
from bench.cost import Turns
from bench.rig import Rig, allow_many_files
from bench.table import CONTENDERS, ROWS, TRIALS, Results, Run, against_baseline, evaluate, trials_for
from bench.traces.trial import Traces
from sandbox.install import history
from sandbox.process import CHECKOUT, SandboxError, say


def _baseline(commit: str) -> str:
    """The name of this commit's contender."""
    try:
        return BASELINE_PREFIX + history.resolve(commit)[:7]
    except SandboxError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _arguments() -> argparse.Namespace:
    cli = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    cli.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)} (default: all)")
    cli.add_argument(
        "--rounds",
        type=int,
        help="default: 5; 3 for chats, llamacpp and mixed, and 1 for traces and fairness",
    )
    cli.add_argument(
        "--quick", action="store_true", help="one round at a fifth of the load, to see that it runs"
    )
    cli.add_argument(
        "--only", action="append", choices=CONTENDERS, help="run this contender; may be repeated"
    )
    cli.add_argument(
        "--baseline",
        type=_baseline,
        metavar="COMMIT",
        help="also run this commit's Tandem, and allow the checkout at most 1.1x its CPU and memory",
    )
    cli.add_argument(
        "--traces", type=Path, metavar="FOLDER", help="where Mooncake's traces are; the row `traces` needs it"
    )
    cli.add_argument("--out", type=Path, default=CHECKOUT / "build/bench", help="default: build/bench")
    args = cli.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        cli.error(f"no row is called {min(unknown)}; choose from {', '.join(ROWS)}")
    if "traces" in args.rows and not args.traces:
        cli.error("the row traces needs --traces FOLDER; docs/internals/benchmarks.md says what it holds")
    args.rows = args.rows or [row for row in ROWS if row != "traces" or args.traces]
    if args.rounds is not None and args.rounds < 1:
        cli.error("--rounds must be at least 1")
    if platform.system() != "Linux":
        cli.error("the benchmark reads CPU time and memory from Linux's /proc")
    return args


def _round(run: Run, contender: str, logs: Path, share: float) -> Turns:
    shutil.rmtree(logs, ignore_errors=True)
    try:
        with Rig(logs) as rig:
            outcome = run(rig, contender, share)
            return outcome if isinstance(outcome, dict) else (yield from outcome)
    except (SandboxError, OSError) as error:
        say(str(error))
        return {"failed": 1}


def _measure(name: str, baselines: list[str], args: argparse.Namespace, results: Results) -> None:
    """Adds one trial's rounds to `results`. Every round starts fresh processes, in shuffled order."""
    trial = replace(TRIALS[name], run=Traces(args.traces.resolve())) if name == "traces" else TRIALS[name]
    contenders = [each for each in trial.contenders if each in (args.only or CONTENDERS)] + baselines
    for number in range(1, (args.rounds or (1 if args.quick else trial.rounds)) + 1):
        with ExitStack() as stack:
            waiting: deque[tuple[str, Turns]] = deque()
            for contender in random.Random(f"{name} {number}").sample(contenders, len(contenders)):
                logs = args.out.resolve() / "logs" / f"{name}-{contender}-{number}"
                turns = _round(trial.for_round(number), contender, logs, 0.2 if args.quick else 1.0)
                waiting.append((contender, stack.enter_context(closing(turns))))
            # A machine's speed drifts within seconds. By taking turns, all contenders meet the same drift.
            while waiting:
                contender, turns = waiting.popleft()
                try:
                    next(turns)
                    waiting.append((contender, turns))
                except StopIteration as end:
                    results.setdefault(name, {}).setdefault(contender, []).append(end.value)
                    shown = ", ".join(f"{figure} {value:.1f}" for figure, value in end.value.items())
                    say(f"{name}, round {number}, {contender}: {shown}")


def main() -> int:
    args = _arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    allow_many_files()
    args.out.mkdir(parents=True, exist_ok=True)
    lines = [line for row in ROWS if row in args.rows for line in ROWS[row]]
    baselines = [args.baseline] if args.baseline else []
    lines += against_baseline(lines, args.baseline) if args.baseline else []
    cpu = next((line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line), "")
    setting = {
        "cpu": cpu.partition(": ")[2] or platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "peers": install.ROUTERS,
        "baseline": args.baseline,
        "quick": args.quick,
        "load_average_at_start": os.getloadavg()[0],
    }
    results: Results = {}
    for name in trials_for(lines):
        is_shown = any(line.trial == name for line in lines)  # if not, it only scales one of Tandem's figures
        _measure(name, baselines if is_shown else [], args, results)
        outcomes = [evaluate(line, results) for line in lines]
        targets = [
            {"measure": o.line.title, "against": o.line.against, **o.medians, "value": o.value, "met": o.met}
            for o in outcomes
        ]
        document = {"setting": setting, "targets": targets, "rounds": results}
        (args.out / "results.json").write_text(json.dumps(document, indent=1, ensure_ascii=False) + "\n")
    columns = [TANDEM, *baselines, *(name for name in CONTENDERS if name != TANDEM)]
    table = report.markdown(outcomes, results, columns)
    (args.out / "results.md").write_text(table)
    report.plot(outcomes, results, columns, args.out / "results.png")
    print(table)
    say(f"The table, the plot and every round's figures are in {args.out}")
    failed = any(
        "failed" in each for trial in results.values() for rounds in trial.values() for each in rounds
    )
    return 2 if failed else int(any(outcome.met is False for outcome in outcomes))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
