"""What it takes to make a cell through the API, and to upgrade, with 1,000 attached."""

import json
import socket
import subprocess
import time
from http.client import HTTPConnection
from pathlib import Path
from statistics import median, quantiles

from lab import Lab
from peers import PORTS
from rounds import heading, row

CELLS, CALLS = 1_000, 40
POLICY = """version = 1
secret.key = { from = "supplied", inject = "bearer", env = "API_KEY" }
allow = [{ programs = ["*"], hosts = ["api.test"], secret = "key" }]
"""


class Platform:
    """A gateway, and the holder of its admin's token."""

    def __init__(self, lab: Lab) -> None:
        self.port = next(PORTS)
        self.command = ["env", f"CELLGATE_HOME={lab.folder}/api-{self.port}", str(lab.cellgate)]
        lab.serve("api", [*self.command, "serve", "--api", f"127.0.0.1:{self.port}"], self.port)
        self.token = self.order("token", "create", "platform", "--role", "admin").strip()

    def order(self, *words: str) -> str:
        return subprocess.run([*self.command, *words], check=True, capture_output=True, text=True).stdout

    def call(self, method: str, cell: str, body: dict[str, object]) -> tuple[float, bytes]:
        """Its milliseconds, with a new connection, and its answer."""
        start, connection = time.perf_counter(), HTTPConnection("127.0.0.1", self.port)
        connection.request(method, f"/v1/cells/{cell}", json.dumps(body), {"Authorization": f"Bearer {self.token}"})
        text = (answer := connection.getresponse()).read()
        if answer.status != 200:
            raise SystemExit(f"{method} {cell} failed: {text.decode()}")
        return (time.perf_counter() - start) * 1000, text

    def make(self, cell: str, source: dict[str, str]) -> tuple[float, bytes]:
        terms = {"policy": POLICY, "secrets": {"key": f"sk-of-{cell}"}, "labels": {"tenant": "a"}, "ttl": "1h"}
        return self.call("PUT", cell, {**terms, **source})


def namespace(name: str) -> dict[str, str]:
    (path := Path(f"/run/api-{name}")).touch()
    subprocess.run(["unshare", f"--net={path}", "true"], check=True)
    return {"netns": str(path)}


def longest_wait_during_upgrade(platform: Platform, port: int) -> tuple[float, float]:
    """The upgrade's milliseconds, and those of the slowest of one cell's new connections meanwhile."""
    began, waits = time.perf_counter(), []
    upgrade = subprocess.Popen([*platform.command, "upgrade"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    while upgrade.poll() is None:
        start = time.perf_counter()
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.sendall(b"GET http://cellgate.internal/env HTTP/1.0\r\n\r\n")
            if b"API_KEY" not in client.makefile("rb").read():
                raise SystemExit("a request failed during the upgrade")
        waits.append(time.perf_counter() - start)
        time.sleep(0.005)
    if upgrade.returncode:
        raise SystemExit(f"the upgrade failed: {upgrade.communicate()[1].decode()}")
    return (time.perf_counter() - began) * 1000, max(waits) * 1000


def report(lab: Lab, rounds: int) -> None:
    platform, listen = Platform(lab), {"listen": "127.0.0.1:0"}
    for number in range(CELLS):
        platform.make(f"idle-{number}", namespace(f"idle-{number}"))

    heading(f"With {CELLS:,} namespaces attached", "Median", "95th percentile")
    for kind in ("listen", "netns"):
        made, deleted = [], []
        for name in (f"{kind}-{number}" for number in range(CALLS * rounds)):
            made.append(platform.make(name, listen if kind == "listen" else namespace(name))[0])
            deleted.append(platform.call("DELETE", name, {})[0])
        for title, times in [(f"Making a `{kind}` cell", made), ("Deleting it", deleted)]:
            row(title, f"{median(times):.1f} ms", f"{quantiles(times, n=20)[-1]:.1f} ms")

    port = int(json.loads(platform.make("watched", listen)[1])["source"].rsplit(":", 1)[1])
    took, waited = zip(*(longest_wait_during_upgrade(platform, port) for _ in range(rounds)), strict=True)
    print(f"\nAn upgrade takes {median(took):,.0f} ms, and a new connection waits at most {median(waited):,.0f} ms.")
