"""The resident memory of a fresh proxy once it holds many open connections."""

import peers
from lab import Lab, Proxy
from rounds import heading, ratio, row, typical

CONNECTIONS = 5_000


def holding(proxy: Proxy) -> float:
    holder = proxy.run(f"python3 hold.py {proxy.port} {CONNECTIONS}")
    mebibytes = proxy.mebibytes()
    proxy.run(f"kill {holder}")
    return mebibytes


def report(lab: Lab, rounds: int) -> None:
    pairs = [(holding(lab.start_cellgate()), holding(peers.nginx(lab))) for _ in range(min(rounds, 3))]
    ours, theirs = zip(*pairs, strict=True)
    heading("Resident memory", "cellgate", "nginx", "Ratio (range)")
    row(f"{CONNECTIONS:,} open connections", typical(ours, "MiB"), typical(theirs, "MiB"), ratio(ours, theirs))
