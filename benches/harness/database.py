"""What cells and requests cost a fleet's PostgreSQL, and how soon a fleet reacts."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path

from lab import API_PORT, Lab
from peers import PORTS
from rounds import heading, row

RUNNERS, CELLS, SECONDS, REQUESTS, LIMITED = 200, 100, 30, 5_000, 200
# An idle connection reports the rows that it has written within this time.
SETTLE_SECONDS = 11
URL = f"https://api.test:{API_PORT}/small"
TOTALS = """
    select (select sum(calls) from pg_stat_statements s join pg_roles r on r.oid = userid where rolname = 'cellgate'),
        (select sum(n_tup_ins + n_tup_upd + n_tup_del) from pg_stat_all_tables where schemaname <> 'pg_catalog'),
        pg_current_wal_insert_lsn() - '0/0',
        (select sum(pg_total_relation_size(relid)) from pg_stat_user_tables),
        (select sum(calls) from pg_stat_statements where query like 'WITH beat%')"""
Run = subprocess.Popen[str]


@dataclass
class Cost:
    statements: float
    rows: float
    wal_bytes: float
    stored_bytes: float
    cpu_seconds: float
    check_ins: float
    seconds: float

    def less(self, other: "Cost", times: float = 1) -> "Cost":
        return Cost(*(ours - theirs * times for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    def show(self, title: str, count: float) -> None:
        statements, rows, wal, stored, cpu, *_ = (max(total / count, 0) for total in astuple(self))
        row(title, f"{statements:.3f}", f"{rows:.3f}", f"{wal:,.0f}", f"{stored:,.0f}", f"{cpu * 1e6:,.0f} µs")


class Postgres:
    """With its default settings, but for the extension that counts statements."""

    def __init__(self, lab: Lab) -> None:
        programs, self.port = next(Path("/usr/lib/postgresql").iterdir()) / "bin", next(PORTS)
        has_every_uid = int(Path("/proc/self/uid_map").read_text().split()[2]) > 65534
        nobody = ["setpriv", "--reuid", "65534", "--regid", "65534", "--clear-groups"]
        user = nobody if has_every_uid else ["unshare", "--map-user", "65534"]
        Path("postgres").mkdir()
        Path("postgres").chmod(0o777)
        data = ["-D", "postgres/data"]
        subprocess.run([*user, programs / "initdb", *data, "-U", "owner"], check=True, capture_output=True)
        settings = ["-k", "", "-p", str(self.port), "-c", "shared_preload_libraries=pg_stat_statements"]
        self.pid = lab.serve("postgres", [*user, str(programs / "postgres"), *data, *settings], self.port)
        while subprocess.run(["pg_isready", "-qh127.0.0.1", f"-p{self.port}"]).returncode:
            time.sleep(0.1)
        self.ask("create extension pg_stat_statements; create user cellgate superuser")

    def ask(self, statement: str) -> list[float]:
        psql = ["psql", "-qAth127.0.0.1", f"-p{self.port}", "-Uowner", "postgres", "-c", statement]
        printed = subprocess.run(psql, check=True, capture_output=True, text=True).stdout
        return [float(field) for field in printed.replace("|", " ").split()]

    def totals(self) -> Cost:
        time.sleep(SETTLE_SECONDS)
        nanoseconds = 0
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (process / "comm").read_text() == "postgres\n":
                    nanoseconds += int((process / "schedstat").read_text().split()[0])
        statements, rows, wal, stored, check_ins = self.ask(TOTALS)
        return Cost(statements, rows, wal, stored, nanoseconds / 1e9, check_ins, time.monotonic())


class Gateway:
    def __init__(self, lab: Lab, postgres: Postgres) -> None:
        self.lab, port = lab, next(PORTS)
        settings = [f"CELLGATE_HOME={lab.folder}/gateway-{port}", f"CELLGATE_FLEET_KEY={lab.key}"]
        self.command = ["env", *settings, str(lab.cellgate)]
        database = f"--database=postgres://cellgate@127.0.0.1:{postgres.port}/postgres"
        self.pid = lab.serve(f"gateway-{port}", [*self.command, "serve", database, f"--pairing=127.0.0.1:{port}"], port)
        self.url = json.loads(self.order("status", "--json"))["pairing_url"]

    def order(self, *words: str) -> str:
        return subprocess.check_output([*self.command, *words], env=self.lab.environment, text=True).strip()


def start(lab: Lab, gateways: list[Gateway], count: int, script: str, policy: str = "policy.toml") -> list[Run]:
    """Starts ephemeral machines, all at once and from one address."""
    invitation = gateways[0].order("invite", "--policy", policy, "--uses", str(count), "--ephemeral")
    run = [str(lab.cellgate), "run", *(f"--gateway={gateway.url}" for gateway in gateways), "--", "sh", "-ec", script]
    settings = {"PATH": lab.environment["PATH"], "CELLGATE_INVITE": invitation}
    homes = [{**settings, "CELLGATE_HOME": f"{lab.folder}/runner-{number}"} for number in range(count)]
    pipe = subprocess.PIPE
    return [subprocess.Popen(run, env=home, cwd="work", stdin=pipe, stdout=pipe, text=True) for home in homes]


def finish(runs: list[Run]) -> None:
    for run in runs:
        printed = run.communicate()[0]
        if run.returncode:
            raise SystemExit(f"a machine's run failed:\n{printed}")


def step(runs: list[Run]) -> list[str]:
    """Lets each script past a `read`, and gives the next line that it prints."""
    for run in runs:
        print(file=run.stdin, flush=True)
    return [run.stdout.readline().strip() for run in runs if run.stdout]


def load(runs: list[Run]) -> int:
    """Has each run h2load, and gives the number of requests that arrived with their key."""
    counts = [int(line.split()[2]) for line in step(runs)]
    if not all(counts):
        raise SystemExit("a cell's requests did not arrive")
    return sum(counts)


def h2load(options: str) -> str:
    return f"read go; h2load --h1 {options} {URL} | grep 'status codes'; "


def report(lab: Lab, _rounds: int) -> None:
    postgres = Postgres(lab)
    gateway = Gateway(lab, postgres)
    finish(start(lab, [gateway], 1, "true"))
    heading("The database's cost of", "Statements", "Rows written", "WAL bytes", "Bytes stored", "CPU time")
    before = postgres.totals()
    time.sleep(SECONDS)
    idle = (last := postgres.totals()).less(before)
    idle.show("An idle gateway, each second", idle.seconds)

    def measure(title: str, work: Callable[[], float]) -> None:
        nonlocal last
        count, earlier = work(), last
        cost = (last := postgres.totals()).less(earlier)
        if title:
            # By its check-ins and not by the clock, since a gateway that is short of CPU makes fewer.
            cost.less(idle, cost.check_ins / idle.check_ins).show(title, count)

    enrolling = 0.0

    def enrol() -> int:
        nonlocal enrolling
        began = time.monotonic()
        finish(start(lab, [gateway], RUNNERS, "true"))
        enrolling = time.monotonic() - began
        return RUNNERS

    measure("A machine that enrols, runs a cell and leaves", enrol)
    cells = start(lab, [gateway], CELLS, "read go; echo; " + h2load(f"--rps 1 -n {SECONDS}") + "read end || true")
    measure("", lambda: len(step(cells)))
    measure("An idle cell, each second", lambda: CELLS * SETTLE_SECONDS)
    measure(f"A request, of {CELLS} cells that each make one a second", lambda: load(cells))
    by_row = "select sum(wal_bytes) / sum(rows), sum(total_exec_time) * 1000 / sum(rows) from pg_stat_statements"
    rows = {table: postgres.ask(f"{by_row} where query like '%INSERT INTO {table} %'") for table in ("cells", "usage")}
    finish(cells)

    limit = '[[limit]]\nhosts = ["api.test"]\nrequests = 1_000_000\nshared_by = "team"\n'
    Path("limited.toml").write_text(Path("policy.toml").read_text() + limit)
    busy = start(lab, [gateway], 1, h2load(f"-c 16 -n {REQUESTS}") + "read end || true")
    script = h2load(f"-n {LIMITED}") + h2load(f"-c 64 -n {LIMITED * 10}") + "read end || true"
    limited = start(lab, [gateway], 1, script, "limited.toml")
    measure("", lambda: 1)
    measure("A request, of a busy gateway", lambda: load(busy))
    measure("A request under a shared limit, one at a time", lambda: load(limited))
    measure("The same, 64 at a time", lambda: load(limited))
    finish(busy + limited)

    heading("Within those, one row of", "WAL bytes", "Time in its statement")
    for table, (wal, microseconds) in rows.items():
        row(f"`{table}`", f"{wal:,.0f}", f"{microseconds:,.0f} µs")
    heading("From", "Until", "Time")
    row(f"Starting {RUNNERS} runners behind one address", "All have enrolled, run and left", f"{enrolling:.1f} s")
    react(lab, postgres, gateway)


def react(lab: Lab, postgres: Postgres, spare: Gateway) -> None:
    fetch = f"curl -sf -m 1 -o /dev/null {URL}"
    script = (
        f"read go; {fetch}; echo; read go; until {fetch}; do :; done; echo; read go; while {fetch}; do :; done; echo"
    )
    for title, how in (("Killing a gateway", signal.SIGKILL), ("A gateway's falling silent", signal.SIGSTOP)):
        doomed = Gateway(lab, postgres)
        cell = start(lab, [doomed, spare], 1, script)
        step(cell)
        os.kill(doomed.pid, how)
        began = time.monotonic()
        step(cell)
        row(title, "Its machine's next request has passed", f"{time.monotonic() - began:.1f} s")

        other = Gateway(lab, postgres)
        name = json.loads(other.order("status", "--json"))["machines"][0]["name"]
        began = time.monotonic()
        revoke, unseen = [*other.command, "revoke", name], subprocess.DEVNULL
        revoking = subprocess.Popen(revoke, env=lab.environment, stdout=unseen, stderr=unseen)
        step(cell)
        if how == signal.SIGKILL:
            row("Revoking it at a third", "A request is refused", f"{time.monotonic() - began:.1f} s")
        else:
            os.kill(doomed.pid, signal.SIGKILL)
        cell[0].kill()
        revoking.wait()
        other.order("detach", name)
