import argparse
import faulthandler
import sys

import numpy as np

import shmrt
from tests.stress import loading, staging, tables
from tests.stress.crew import Tally
from tests.support.processes import segment_files

KILLS_A_ROUND = 50
SHARES = {"tables": (tables, 0.4), "staging": (staging, 0.4), "loading": (loading, 0.2)}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stress")
    parser.add_argument("--kills", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--recovery", type=float, default=1, help="seconds within which survivors must move again")
    parser.add_argument("--only", choices=SHARES)
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    shmrt.collect_garbage()
    before, slowest = segment_files(), 0
    print("| Campaign | Kills | Operations | Median recovery | Slowest recovery |\n|---|---|---|---|---|")
    for name in [arguments.only] if arguments.only else SHARES:
        (campaign, share), tally = SHARES[name], Tally()
        while tally.kills < arguments.kills * (1 if arguments.only else share):
            faulthandler.dump_traceback_later(120, exit=True)
            campaign.run_round(KILLS_A_ROUND, rng, tally)
            assert segment_files() <= before, f"segments were left: {segment_files() - before}"
        times = np.array(tally.recoveries) * 1000
        slowest = max(slowest, times.max() / 1000)
        print(f"| {name} | {tally.kills:,} | {tally.operations:,} | {np.median(times):.0f} ms | {times.max():.0f} ms |")
    if slowest > arguments.recovery:
        sys.exit(f"survivors took {slowest:.2f} s to move again")


main()
