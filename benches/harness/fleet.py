"""What cells and paired machines cost the gateway that serves them."""

import json
import subprocess
import time
from pathlib import Path

from cost import CONNECTION, DOWNLOAD, HTTP1
from lab import API_PORT, OTHER_CORE, PROXY_CORE, Lab, Proxy
from peers import PORTS
from rounds import heading, interleaved, ratio, row, typical

CELLS, PAIRED_CELLS, IDLE_SECONDS = 1_000, 100, 20


class Gateway:
    """`cellgate serve`, with a state directory of its own."""

    def __init__(self, lab: Lab) -> None:
        port = next(PORTS)
        self.lab, self.state = lab, lab.folder / f"gateway-{port}"
        self.command = ["env", f"CELLGATE_HOME={self.state}", str(lab.cellgate)]
        pid = lab.serve(self.state.name, [*PROXY_CORE, *self.command, "serve", "--pairing", f"127.0.0.1:{port}"], port)
        self.process = Proxy("cellgate serve", API_PORT, pid, lab.shell([]))
        Path("any-program.toml").write_text(Path("policy.toml").read_text().replace('["h2load"', '["*", "h2load"'))

    def order(self, *words: str) -> str:
        done = subprocess.run([*self.command, *words], env=self.lab.environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"`cellgate {' '.join(words)}` failed: {done.stderr}")
        return done.stdout

    def attach_namespaces(self, count: int) -> list[Path]:
        namespaces = [Path(f"/run/{self.state.name}-{number}") for number in range(count)]
        for path in namespaces:
            path.touch()
            subprocess.run(["unshare", f"--net={path}", "true"], check=True)
            self.order("attach", path.name, "--policy", "any-program.toml", "--netns", str(path))
        return namespaces

    def inside(self, namespace: Path) -> Proxy:
        """Without the lab's hosts file, so that its names come from the gateway."""
        Path("resolver").write_text("nameserver 192.0.2.53\n")
        names = (
            f'mount --bind /dev/null /etc/hosts; mount --bind {self.lab.folder}/resolver /etc/resolv.conf; exec "$@"'
        )
        shell = self.lab.shell(["nsenter", f"--net={namespace}", "unshare", "--mount", "sh", "-ec", names, "-"])
        return Proxy(self.process.name, API_PORT, self.process.pid, shell)

    def pair(self) -> list[str]:
        """The command that starts a cell on a new machine."""
        url = json.loads(self.order("status", "--json"))["pairing_url"]
        machine = ["env", "-u", "KEY", f"CELLGATE_HOME={self.state}-machine", *OTHER_CORE, str(self.lab.cellgate)]
        subprocess.run([*machine, "pair", url, "--name", "machine"], check=True, capture_output=True)
        self.order("approve", json.loads(self.order("pending", "--json"))[0]["id"], "--policy", "policy.toml")
        return [*machine, "run", "--gateway", url, "--"]

    def footprint(self) -> tuple[float, int]:
        """Its resident KiB, and its descriptors."""
        return self.process.mebibytes() * 1024, len(list(Path(f"/proc/{self.process.pid}/fd").iterdir()))

    def row_for_each_of(self, count: int, title: str, before: tuple[float, int]) -> None:
        (memory, descriptors), start = self.footprint(), self.process.cpu_seconds()
        time.sleep(IDLE_SECONDS)
        idle = (self.process.cpu_seconds() - start) / IDLE_SECONDS / count * 1e6
        row(
            title,
            f"{(memory - before[0]) / count:.0f} KiB",
            f"{(descriptors - before[1]) / count:.1f}",
            f"{idle:.1f} µs",
        )


def one_request(cell: Proxy) -> None:
    if "codes: 1 2xx" not in (printed := cell.run(f"h2load {cell.url}/small")):
        raise SystemExit(f"a cell's request did not arrive with its key:\n{printed}")


def report(lab: Lab, rounds: int) -> None:
    heading("For each idle cell, the gateway's", "Memory", "Descriptors", "CPU time a second")
    gateway = Gateway(lab)
    empty, namespaces = gateway.footprint(), gateway.attach_namespaces(CELLS)
    gateway.row_for_each_of(CELLS, f"{CELLS:,} attached namespaces", empty)
    for namespace in namespaces:
        one_request(cell := gateway.inside(namespace))
        cell.shell.communicate()
    gateway.row_for_each_of(CELLS, "The same, once each has made a request", empty)

    gateway = Gateway(lab)
    empty, run = gateway.footprint(), gateway.pair()
    cells = [Proxy("a paired cell", API_PORT, gateway.process.pid, lab.shell(run)) for _ in range(PAIRED_CELLS)]
    for cell in cells:
        one_request(cell)
    gateway.row_for_each_of(PAIRED_CELLS, f"{PAIRED_CELLS} cells on a paired machine", empty)

    local = lab.start_cellgate()
    heading("The gateway's CPU time", "A local cell", "A paired machine's", "Ratio (range)")
    for workload in (HTTP1, CONNECTION, DOWNLOAD):
        near, far = interleaved([local, cells[0]], workload.cost, rounds)
        row(workload.title, typical(near, workload.unit), typical(far, workload.unit), ratio(far, near))

    HTTP1.send(fresh := lab.start_cellgate())
    fresh.shell.communicate()
    newest = max(Path("state/logs").glob("*.jsonl"), key=lambda log: log.stat().st_mtime)
    print(f"\nA request adds {newest.stat().st_size / HTTP1.requests:.0f} bytes to the log.")
