"""Many mixed requests through one cell, some of which fail: does anything grow, and is each on record?"""

import json
import re
import socket
import ssl
import struct
import subprocess
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from lab import Lab, Proxy

ROUNDS = 20
FEWEST = 10_000
# Pools and the allocator fill during the first rounds.
WARM_ROUNDS = 5
MEMORY_SLACK, DESCRIPTOR_SLACK = 1.15, 32
FAULTY_PORT, CLOSED_PORT = 444, 445
# With the whole bundle, curl would spend 40 ms on reading it for each connection.
CURL = (
    "curl -s --no-progress-meter --cacert /run/cellgate/ca.pem --parallel --parallel-max 8"
    " -w '\\nstatus %{http_code} %{exitcode}\\n'"
)
MORE_POLICY = f"""
[[allow]]
programs = ["curl"]
hosts = ["api.test"]
ports = [{CLOSED_PORT}]
addresses = ["127.0.0.1/32"]
inspect = true

[[deny]]
programs = ["*"]
hosts = ["api.test"]
ports = [443]
paths = ["/private/**"]
"""


@dataclass
class Workload:
    """`{n}` in the command is the number of requests. Each must end as `ending` says."""

    per_thousand: int
    command: str
    ending: str
    is_allowed: bool = True

    def run(self, cellgate: Proxy, count: int) -> None:
        printed = cellgate.run(self.command.replace("{n}", str(count)) + " || true")
        by_h2load = re.search(rf"(\d+) {self.ending}", printed) if self.command.startswith("h2load") else None
        ended = int(by_h2load[1]) if by_h2load else printed.splitlines().count(f"status {self.ending}")
        if ended != count:
            raise SystemExit(f"{ended} of {count} ended as expected in `{self.command}`:\n{printed[-1000:]}")


API, FAULTY = "https://api.test", f"https://api.test:{FAULTY_PORT}"
WORKLOADS = [
    Workload(540, f"h2load -n {{n}} -c 4 -m 16 {API}/small", "2xx"),
    Workload(300, f"h2load -n {{n}} -c 8 --h1 {API}/small", "2xx"),
    Workload(100, f"h2load -n {{n}} -c 2 -m 8 {API}/private/file", "4xx", is_allowed=False),
    Workload(40, f"h2load -n {{n}} -c 2 --h1 -d upload {API}/small", "4xx"),
    Workload(10, f"{CURL} --http1.1 -H 'Connection: close' '{API}/small?[1-{{n}}]'", "200 0"),
    Workload(2, f"{CURL} 'https://name[1-{{n}}].test/'", "403 0", is_allowed=False),
    Workload(2, f"{CURL} 'https://api.test:{CLOSED_PORT}/[1-{{n}}]'", "502 0"),
    Workload(2, f"{CURL} '{FAULTY}/reset/[1-{{n}}]'", "502 0"),
    Workload(2, f"{CURL} --http1.1 '{FAULTY}/cut/[1-{{n}}]'", "200 18"),
    # The client gives up on an origin that has stalled, as soon as it has seen the length.
    Workload(2, f"{CURL} --http1.1 --max-filesize 9 '{FAULTY}/stall/[1-{{n}}]'", "200 63"),
]


def misbehave(plain: socket.socket, tls: ssl.SSLContext) -> None:
    try:
        with tls.wrap_socket(plain, server_side=True) as stream:
            request = stream.recv(4096)
            if b" /reset/" in request:
                stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                return
            stream.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\nhalf\n")
            if b" /stall/" in request:
                stream.recv(1)
    except OSError:
        pass  # The proxy may hang up first.


def start_faulty_origin() -> None:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("api.pem", "api.key")
    listener = socket.create_server(("127.0.0.1", FAULTY_PORT), backlog=128)

    def accept() -> None:
        while True:
            threading.Thread(target=misbehave, args=(listener.accept()[0], tls), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def footprint(cellgate: Proxy) -> tuple[float, int]:
    """Its MiB of memory, apart from mapped files, which the kernel may drop; and its open descriptors."""
    return cellgate.mebibytes("RssAnon"), len(list(Path(f"/proc/{cellgate.pid}/fd").iterdir()))


def decisions_on_record(lab: Lab) -> Counter[str]:
    """Having checked the log's chain and signatures."""
    (log,) = Path("state/logs").glob("*.jsonl")
    subprocess.run([lab.cellgate, "log", "verify", log], check=True, env=lab.environment, stdout=subprocess.DEVNULL)
    show = [str(lab.cellgate), "log", "show", "--json", str(log)]
    with subprocess.Popen(show, env=lab.environment, stdout=subprocess.PIPE) as shown:
        records = map(json.loads, shown.stdout or [])
        return Counter(record["decision"] for record in records if "decision" in record and "answers" not in record)


def report(lab: Lab, requests: int) -> None:
    start_faulty_origin()
    Path("work/upload").write_bytes(bytes(4096))
    with Path("policy.toml").open("a") as policy:
        policy.write(MORE_POLICY)
    cellgate = lab.start_cellgate()
    sent: Counter[str] = Counter()
    footprints = []

    print("| Requests so far | Anonymous memory | Descriptors |\n|---|---|---|")
    for _ in range(ROUNDS):
        for workload in WORKLOADS:
            count = requests * workload.per_thousand // (1000 * ROUNDS)
            workload.run(cellgate, count)
            sent["allow" if workload.is_allowed else "deny"] += count
        footprints.append(footprint(cellgate))
        print(f"| {sent.total():,} | {footprints[-1][0]:.1f} MiB | {footprints[-1][1]} |", flush=True)
    cellgate.shell.communicate()

    recorded = decisions_on_record(lab)
    print(f"\n{sent.total():,} requests, {recorded.total():,} decisions on record ({recorded['deny']:,} denials).")
    early, late = footprints[WARM_ROUNDS : 2 * WARM_ROUNDS], footprints[-WARM_ROUNDS:]
    if recorded != sent:
        raise SystemExit(f"sent {dict(sent)}, but the log has {dict(recorded)}")
    if min(memory for memory, _ in late) > MEMORY_SLACK * max(memory for memory, _ in early):
        raise SystemExit("memory grew")
    if min(count for _, count in late) > DESCRIPTOR_SLACK + max(count for _, count in early):
        raise SystemExit("descriptors grew")
