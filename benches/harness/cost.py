"""The CPU time that each proxy spends on a unit of work."""

from dataclasses import dataclass, replace
from statistics import median

import peers
from lab import CIPHER, GROUP, LARGE_FILE_BYTES, MEDIUM_FILE_BYTES, Lab, Proxy
from rounds import heading, interleaved, ratio, row, typical

H2LOAD = f"h2load --tls13-ciphers {CIPHER} --groups {GROUP}"


@dataclass(frozen=True)
class Workload:
    title: str
    options: str
    path: str
    requests: int
    unit: str = "µs"
    units_a_second: float = 1e6
    is_passed: bool = False
    origin: str = ""

    def send(self, proxy: Proxy) -> None:
        origin = self.origin or f"https://api.test:{proxy.passed_port if self.is_passed else proxy.port}"
        printed = proxy.run(f"{H2LOAD} -n {self.requests} {self.options} {origin}/{self.path}")
        if f"status codes: {self.requests} 2xx" not in printed or " 0 failed" not in printed:
            raise SystemExit(f"not every request through {proxy.name} arrived with its key:\n{printed}")

    def cost(self, proxy: Proxy) -> float:
        before = proxy.cpu_seconds()
        self.send(proxy)
        return (proxy.cpu_seconds() - before) / self.requests * self.units_a_second


HTTP1 = Workload("HTTP/1.1, a small request", "--h1 -c 32", "small", 50_000)
HTTP2 = Workload("HTTP/2, a small request", "-c 4 -m 16", "small", 50_000)
CONNECTION = Workload("A new TLS connection and its request", "--h1 -c 2000 -r 1 --rate-period 1ms", "small", 2_000)
DOWNLOAD = Workload("An intercepted download, for each GB", "--h1 -c 1", "large", 10, "ms", 1e12 / LARGE_FILE_BYTES)
PAIRS = Workload("The same, two at a time, of 32 MiB each", "--h1 -c 2", "medium", 32, "ms", 1e12 / MEDIUM_FILE_BYTES)
PASSED = replace(DOWNLOAD, title="A download that is passed through, for each GB", is_passed=True)


def report(lab: Lab, rounds: int) -> None:
    cellgate, nginx, haproxy = lab.start_cellgate(), peers.nginx(lab), peers.haproxy(lab)
    heading("Proxy CPU time", "cellgate", "nginx", "HAProxy", "Against the better (range)")
    for workload in (HTTP1, HTTP2, CONNECTION, DOWNLOAD, PAIRS):
        ours, *theirs = costs = interleaved([cellgate, nginx, haproxy], workload.cost, rounds)
        row(workload.title, *(typical(cost, workload.unit) for cost in costs), ratio(ours, min(theirs, key=median)))
    ours, spliced = interleaved([cellgate, haproxy], PASSED.cost, rounds)
    row(PASSED.title, typical(ours, "ms"), "", typical(spliced, "ms"), ratio(ours, spliced))


def report_forward_proxies(lab: Lab, rounds: int) -> None:
    proxies = [lab.start_cellgate(), peers.squid(lab), peers.mitmproxy(lab)]
    requests = {"cellgate": 50_000, "Squid": 10_000, "mitmproxy": 2_000}
    ours, *theirs = interleaved(proxies, lambda it: replace(HTTP1, requests=requests[it.name]).cost(it), rounds)
    heading(HTTP1.title, "Proxy CPU time", "Times cellgate's (range)")
    row("cellgate", typical(ours, "µs"), "")
    for proxy, costs in zip(proxies[1:], theirs, strict=True):
        row(proxy.name, typical(costs, "µs"), ratio(costs, ours))
