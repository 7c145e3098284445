"""The coordinator alone on the default journal: what it absorbs a second, and whether a long study slows it."""

import argparse
import tempfile
import time
from pathlib import Path

from paceline.search.studies import Studies
from tests.benchmarks.simulated import TimedLoop, lottery, simulated_training, usps_spec

SLOTS = 32


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--cpu-time", action="store_true", help="count the process's time, on a busy machine")
    options = parser.parse_args()
    tenth = options.trials // 10
    # The budget lies beyond the last trial timed, so that the cohort is full to the end.
    spec = usps_spec(f"budget.trials={options.trials + 2 * SLOTS}")
    training = simulated_training(spec, SLOTS, lottery)
    print(f"One simulated worker with {SLOTS} slots reports after every epoch. Only the coordinator is timed.")
    print(f"{'trials':>7} {'ms a trial':>11} {'starts/s':>9} {'epochs/s':>9}")
    # Beside the user's files, because a temporary folder may be in memory, where a sync is free.
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:
        study = Studies(f"{folder}/optuna.log").admit(spec)
        loop = TimedLoop(study, time.process_time if options.cpu_time else time.perf_counter)
        coordinator, ledger, costs = loop.coordinator, loop.coordinator.search.ledger, []
        for end in range(tenth, options.trials + 1, tenth):
            seconds, started, epochs = 0.0, ledger.started, coordinator.epochs
            while ledger.started < max(end, started + 1):
                replies, _, turn = loop.serve([training.request("worker")])
                seconds += turn
                training.apply(replies["worker"])
                training.train_epoch()
            starts, reports = (ledger.started - started) / seconds, (coordinator.epochs - epochs) / seconds
            costs.append(1 / starts)
            print(f"{end:7} {1e3 / starts:11.2f} {starts:9.0f} {reports:9.0f}", flush=True)
    total = sum(loop.seconds.values())
    print(f"Together: {coordinator.epochs / total:.0f} epoch reports (target 500) and ", end="")
    print(f"{ledger.started / total:.0f} trial starts (target 20) a second")
    print(f"The last {tenth} trials cost {costs[-1] / costs[0]:.2f} times the first {tenth} (target: at most 2)")
    print("Its time:", ", ".join(f"{part} {seconds / total:.0%}" for part, seconds in loop.seconds.items()))


if __name__ == "__main__":
    main()
