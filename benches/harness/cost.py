"""The CPU time that each proxy spends on a unit of work."""

from dataclasses import dataclass
from statistics import median

from lab import CIPHER, GROUP, LARGE_FILE_BYTES, Lab, Proxy


@dataclass(frozen=True)
class Workload:
    title: str
    options: str
    path: str
    requests: int
    unit: str = "µs"
    units_a_second: float = 1e6


WORKLOADS = (
    Workload("HTTP/1.1, a small request", "--h1 -c 32", "small", 50_000),
    Workload("HTTP/2, a small request", "-c 4 -m 8", "small", 50_000),
    Workload("A new TLS connection and its request", "--h1 -c 2000 -r 1 --rate-period 2ms", "small", 2_000),
    Workload("A download, for each GB", "--h1 -c 1", "large", 10, "ms", 1e3 * 1e9 / LARGE_FILE_BYTES),
)


def measure(proxy: Proxy, workload: Workload) -> float:
    load = f"h2load --tls13-ciphers {CIPHER} --groups {GROUP} -n {workload.requests} {workload.options}"
    before = proxy.cpu_seconds()
    printed = proxy.run(f"{load} {proxy.url}/{workload.path}")
    spent = proxy.cpu_seconds() - before
    if f"status codes: {workload.requests} 2xx" not in printed or " 0 failed" not in printed:
        raise SystemExit(f"not every request through {proxy.name} arrived with its key:\n{printed}")
    return spent / workload.requests * workload.units_a_second


def report(lab: Lab, rounds: int) -> None:
    cellgate, nginx = lab.start_cellgate(), lab.start_nginx()
    print("| Proxy CPU time | cellgate | nginx | Ratio (range) |\n|---|---|---|---|")
    for workload in WORKLOADS:
        _warm_up, *pairs = [(measure(cellgate, workload), measure(nginx, workload)) for _ in range(rounds + 1)]
        ours, theirs = (f"{median(costs):.1f} {workload.unit}" for costs in zip(*pairs, strict=True))
        ratios = [own / other for own, other in pairs]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {workload.title} | {ours} | {theirs} | {spread} |", flush=True)
