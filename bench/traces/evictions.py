"""What knowing of evictions is worth: the traces in virtual time, with each kind of knowledge."""

import argparse
from pathlib import Path
from statistics import fmean

from bench.traces import model
from bench.traces.replay import Replay
from bench.traces.scenarios import IDLE, SCENARIOS
from sandbox.process import SandboxError

_SEEDS = (1, 2)


def main() -> None:
    cli = argparse.ArgumentParser(prog="python -m bench.traces.evictions", description=__doc__)
    cli.add_argument("traces", type=Path, metavar="FOLDER", help="where Mooncake's traces are")
    folder, speeds = cli.parse_args().traces, [model.TOKENS_PER_SECOND] * model.ENGINES
    print("| Mean first token, s | Blocks | Unknown | Counted | Exact |\n| --- | --: | --: | --: | --: |")
    for scenario in (each for each in SCENARIOS if not each.name.endswith(IDLE)):
        try:
            trace = scenario.arrivals(folder)
        except SandboxError as error:
            cli.exit(2, f"{error}\n")
        for blocks in (model.BLOCKS, model.BLOCKS // 4):
            means = [
                fmean(
                    each.first_token
                    for seed in _SEEDS
                    for each in Replay(speeds, evictions=kind, blocks=blocks, seed=seed).run(trace)
                )
                for kind in ("unknown", "counted", "exact")
            ]
            print(
                f"| {scenario.name} | {blocks:,} | {' | '.join(f'{mean:.2f}' for mean in means)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
