"""The benchmark's command line. `benches/run` starts it inside new namespaces."""

import argparse
import tempfile
from pathlib import Path

import authoring
import cost
import database
import endurance
import fleet
import growth
import interfaces
import latency
import memory
import model
import postgres
import project
import soak
import ssh
import startup
import work
from lab import Lab

import api
import console

PARTS = {
    "startup": startup.report,
    "project": project.report,
    "work": work.report,
    "cost": cost.report,
    "latency": latency.report,
    "memory": memory.report,
    "forward-proxies": cost.report_forward_proxies,
    "model": model.report,
    "postgres": postgres.report,
    "ssh": ssh.report,
    "growth": growth.report,
    "authoring": authoring.report,
    "interfaces": interfaces.report,
    "fleet": fleet.report,
    "api": api.report,
    "console": console.report,
    "database": database.report,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/run")
    parser.add_argument("cellgate", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the tables to make (default: all)")
    parser.add_argument("--rounds", type=int, default=5, help="interleaved rounds of each workload (default: 5)")
    parser.add_argument(
        "--endurance", action="store_true", help="instead: 4 GB each way, and a stream silent for 610 s"
    )
    parser.add_argument(
        "--soak", type=int, nargs="?", const=1_000_000, metavar="N", help="instead: N mixed requests (a million)"
    )
    options = parser.parse_args()
    if options.soak is not None and options.soak < soak.FEWEST:
        parser.error(f"--soak needs at least {soak.FEWEST} requests, to make some of each kind in each round")
    if options.rounds < 1:
        parser.error("--rounds needs at least 1")

    # Servers end only with the namespace, so one may still be writing here.
    with tempfile.TemporaryDirectory(prefix="cellgate-bench-", ignore_cleanup_errors=True) as folder:
        lab = Lab(Path(folder), options.cellgate.resolve())
        if options.endurance:
            endurance.report(lab)
        elif options.soak:
            soak.report(lab, options.soak)
        else:
            for part in options.only:
                PARTS[part](lab, options.rounds)


main()
