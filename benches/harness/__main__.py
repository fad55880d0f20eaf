"""The benchmark's command line. `benches/run` starts it inside new namespaces."""

import argparse
import tempfile
from pathlib import Path

import cost
import endurance
import startup
from lab import Lab


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/run")
    parser.add_argument("cellgate", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=5, help="interleaved rounds of each workload (default: 5)")
    parser.add_argument(
        "--endurance", action="store_true", help="instead: 4 GB each way, and a stream silent for 610 s"
    )
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="cellgate-bench-") as folder:
        lab = Lab(Path(folder), options.cellgate.resolve())
        if options.endurance:
            endurance.report(lab)
        else:
            cost.report(lab, options.rounds)
            startup.report(lab)


main()
