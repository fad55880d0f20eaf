"""The resident memory of a fresh proxy once it holds many open connections."""

import time

import peers
from lab import Lab, Proxy
from rounds import heading, ratio, row, typical

CONNECTIONS = 5_000


def holding(proxy: Proxy) -> float:
    holder = proxy.run(f"python3 hold.py {proxy.port} {CONNECTIONS}")
    mebibytes = proxy.mebibytes()
    proxy.run(f"kill {holder}")
    return mebibytes


def unread(proxy: Proxy, count: int) -> list[float]:
    """Before, during and after."""
    proxy.run("true")
    before = proxy.mebibytes()
    holder = proxy.run(f"python3 hold.py {proxy.port} {count} large")
    time.sleep(5)  # The buffers fill.
    during = proxy.mebibytes()
    proxy.run(f"kill {holder}")
    time.sleep(5)
    return [before, during, proxy.mebibytes()]


def report(lab: Lab, rounds: int) -> None:
    pairs = [(holding(lab.start_cellgate()), holding(peers.nginx(lab))) for _ in range(min(rounds, 3))]
    ours, theirs = zip(*pairs, strict=True)
    heading("Resident memory", "cellgate", "nginx", "Ratio (range)")
    row(f"{CONNECTIONS:,} open connections", typical(ours, "MiB"), typical(theirs, "MiB"), ratio(ours, theirs))

    heading("cellgate's resident memory", "Before", "During", "After")
    for count in (200, 700):
        row(f"{count} unread downloads", *(typical([it], "MiB") for it in unread(lab.start_cellgate(), count)))
