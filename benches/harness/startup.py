"""The wall time of a cell that does nothing, beside bubblewrap with the same namespaces."""

import subprocess
import time
from statistics import median

from lab import Lab
from rounds import heading, interleaved, ratio, row, typical

RUNS = 40
BUBBLEWRAP = "bwrap --unshare-all --ro-bind / / --proc /proc --dev /dev --tmpfs /tmp --chdir /"


def report(lab: Lab, rounds: int) -> None:
    def milliseconds(command: list[str]) -> float:
        start, nothing = time.perf_counter(), subprocess.DEVNULL
        subprocess.run(
            [*command, "true"], check=True, stdin=nothing, capture_output=True, cwd="work", env=lab.environment
        )
        return (time.perf_counter() - start) * 1e3

    commands = [lab.run_command(), BUBBLEWRAP.split()]
    ours, theirs = interleaved(commands, lambda command: median(milliseconds(command) for _ in range(RUNS)), rounds)
    heading("From start to exit", "cellgate", "bubblewrap", "Ratio (range)")
    row("`true` in a cell", typical(ours, "ms"), typical(theirs, "ms"), ratio(ours, theirs))
