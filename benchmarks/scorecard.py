"""Measures whatever has no result in benchmarks/results, then draws docs/scorecard.md.

Stop it at any time. Repeating it, without --fresh, loses only the unit that was running.
"""

import argparse
import sys

from scoring import page, running, store
from scoring.experiments import EXPERIMENTS

PAGE = store.BENCHMARKS.parent / "docs" / "scorecard.md"


def measure(experiments, results, only=None, fresh=None):
    """Runs what is due, and returns the commands that failed."""
    named = [*(only or ()), *(fresh or ())]
    chosen = named or experiments
    units = [
        (name, command, results / name / f"{unit}.json")
        for name, experiment in experiments.items()
        for unit, command in experiment.items()
    ]
    # A mark says that a unit is due. Its old result stays until there is a new one.
    for name, _, file in units:
        if name in chosen and (
            not file.exists() or (fresh is not None and name in (fresh or chosen))
        ):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.with_suffix(".due").touch()
    failed = []
    for name, command, file in units:
        if (mark := file.with_suffix(".due")).exists() and (name in named or not named):
            print(f"Measuring {name}: {command}", flush=True)
            if running.measure(command, file):
                mark.unlink()
            else:
                failed.append(command)
    return failed


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"Experiments: {', '.join(EXPERIMENTS)}."
    )
    names = {"choices": EXPERIMENTS, "metavar": "NAME"}
    parser.add_argument("--only", nargs="+", **names, help="measure only these")
    parser.add_argument(
        "--fresh", nargs="*", **names, help="measure again; by default, every study"
    )
    parser.add_argument("--render", action="store_true", help="measure nothing")
    options = parser.parse_args()
    if options.render and (options.only or options.fresh is not None):
        parser.error("--render measures nothing, so it takes neither --only nor --fresh.")
    failed = []
    if not options.render:
        failed = measure(EXPERIMENTS, store.RESULTS, options.only, options.fresh)
    PAGE.write_bytes(page.drawn(store.RESULTS).encode())
    print(f"Wrote {PAGE}.")
    if failed:
        sys.exit(f"Failed, and still due: {'; '.join(failed)}. Any earlier results are kept.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("Stopped. Repeat the command, without --fresh, to resume.", file=sys.stderr)
        sys.exit(130)
