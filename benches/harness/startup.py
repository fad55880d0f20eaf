"""The wall time of a cell that does nothing, beside bubblewrap with the same namespaces."""

import subprocess
import time
from statistics import median, quantiles

from lab import Lab

RUNS = 200
BUBBLEWRAP = "bwrap --unshare-all --ro-bind / / --proc /proc --dev /dev --tmpfs /tmp --chdir /"


def milliseconds(lab: Lab, command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(
        [*command, "true"], check=True, stdin=subprocess.DEVNULL, capture_output=True, cwd="work", env=lab.environment
    )
    return (time.perf_counter() - start) * 1e3


def report(lab: Lab) -> None:
    pairs = [(milliseconds(lab, lab.run_command()), milliseconds(lab, BUBBLEWRAP.split())) for _ in range(RUNS)]
    print("\n| From start to exit | Median | 90th percentile |\n|---|---|---|")
    for name, times in zip(("`cellgate run -- true`", "`bwrap ... true`"), zip(*pairs, strict=True), strict=True):
        print(f"| {name} | {median(times):.1f} ms | {quantiles(times, n=10)[-1]:.1f} ms |")
