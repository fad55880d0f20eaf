"""Whether a unit of work costs more when there is more of something else, and what another core gives."""

import gzip
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from cost import CONNECTION, HTTP1, Workload
from fleet import Gateway
from lab import CORES, Lab, Proxy
from rounds import heading, interleaved, ratio, row, typical


def report(lab: Lab, rounds: int) -> None:
    def compare(title: str, figures: Sequence[Sequence[float]], unit: str) -> None:
        row(title, typical(figures[0], unit), typical(figures[1], unit), ratio(figures[1], figures[0]))

    heading("", "The first", "The second", "Ratio (range)")
    for kind in ("hosts", "paths"):
        commands = [[str(lab.cellgate.parent / "examples/decision"), count, kind] for count in ("10", "10000")]
        times = interleaved(commands, lambda command: float(subprocess.check_output(command)), rounds)
        compare(f"A decision with 10 and 10,000 rules, for different {kind}", times, "ns")

    few, many = lab.start_cellgate(), lab.start_cellgate()
    holders = [proxy.run(f"python3 hold.py {proxy.port} {count}") for proxy, count in ((few, 500), (many, 5000))]
    compare("A request with 500 and 5,000 open connections", interleaved([few, many], HTTP1.cost, rounds), "µs")
    for proxy, holder, count in zip((few, many), holders, (100, 1000), strict=True):
        proxy.run(f"kill {holder}; for n in $(seq {count}); do sleep 1h & done")
    costs = interleaved([few, many], CONNECTION.cost, rounds)
    compare("A new connection with 100 and 1,000 processes in the cell", costs, "µs")

    gateways = [Gateway(lab), Gateway(lab)]
    cells = [gateway.attach_namespaces(count)[0] for gateway, count in zip(gateways, (100, 1000), strict=True)]
    behind = [gateway.inside(cell) for gateway, cell in zip(gateways, cells, strict=True)]
    compare("A request with 100 and 1,000 cells attached", interleaved(behind, HTTP1.cost, rounds), "µs")

    proxies = [lab.start_cellgate(), lab.start_cellgate(cores=[])]
    title = f"Compressed text scrubbed each second, on 1 and {len(CORES)} cores"
    compare(title, interleaved(proxies, scrubbing_rate(), rounds), "MB")


def scrubbing_rate() -> Callable[[Proxy], float]:
    """The one workload that costs the proxy far more than its client and origin, which share the cores."""
    text = "".join(f'{{"id": {number * 7919 % 1000003}, "object": "item"}}\n' for number in range(200_000)).encode()
    Path("text.gz").write_bytes(gzip.compress(text))
    workload: Workload = replace(HTTP1, options="--h1 -c 8 -H 'Accept-Encoding: gzip'", path="text", requests=160)

    def rate(proxy: Proxy) -> float:
        start = time.perf_counter()
        workload.send(proxy)
        return workload.requests * len(text) / 1e6 / (time.perf_counter() - start)

    return rate
