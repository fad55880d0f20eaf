"""`pgbench -S` through cellgate, and through PgBouncer in session mode. Each logs in by SCRAM, over verified TLS."""

import shutil
import subprocess
from functools import partial
from pathlib import Path

from lab import OTHER_CORE, PROXY_CORE, Lab, Proxy
from rounds import heading, interleaved, ratio, row, typical

PORT, BOUNCER_PORT, CLIENTS, TRANSACTIONS = 5432, 6432, 8, 16_000
PROGRAMS = Path("/usr/lib/postgresql")
# Neither server runs as root.
UNPRIVILEGED = ["unshare", "--map-user=1", "--map-group=1"]


def report(lab: Lab, rounds: int) -> None:
    programs = max(PROGRAMS.iterdir()) / "bin"
    start_server(lab, programs)
    Path("postgres.toml").write_text(
        'version = 1\nupstream.ca_files = ["ca.pem"]\nsecret.db = { from = "env:KEY", inject = { postgres = "app" } }\n'
        f'[[allow]]\nprograms = ["{programs}/pgbench"]\nhosts = ["api.test"]\n'
        'addresses = ["127.0.0.1"]\nsecret = "db"\n'
    )
    cellgate = lab.start_cellgate(policy="postgres.toml")
    cellgate.port = PORT
    proxies = [cellgate, start_pgbouncer(lab)]
    heading("A transaction of `pgbench -S`, proxy CPU time", "cellgate", "PgBouncer", "Ratio (range)")
    for title, mode in (("TLS to the server", "disable"), ("TLS on both sides", "require")):
        ours, theirs = interleaved(proxies, partial(microseconds, f"PGSSLMODE={mode} {programs}/pgbench"), rounds)
        row(title, typical(ours, "µs"), typical(theirs, "µs"), ratio(ours, theirs))


def microseconds(pgbench: str, proxy: Proxy) -> float:
    before = proxy.cpu_seconds()
    proxy.run(f"{pgbench} -nS -c {CLIENTS} -t {TRANSACTIONS // CLIENTS} -h api.test -p {proxy.port} -U app postgres")
    return (proxy.cpu_seconds() - before) / TRANSACTIONS * 1e6


def start_server(lab: Lab, programs: Path) -> None:
    def run(command: str) -> None:
        environment = {**lab.environment, "PGPASSWORD": lab.key}
        subprocess.run([*UNPRIVILEGED, "sh", "-ec", command], check=True, capture_output=True, env=environment)

    Path("password").write_text(lab.key)
    run(f"{programs}/initdb -N -U app -A scram-sha-256 --pwfile password db")
    shutil.copy("api.pem", "db/server.crt")
    Path(shutil.copy("api.key", "db/server.key")).chmod(0o600)
    lab.serve("postgres", [*OTHER_CORE, *UNPRIVILEGED, f"{programs}/postgres", "-D", "db", "-k", "", "-l", "-F"], PORT)
    run(f"{programs}/pg_isready -h api.test -U app || sleep 2; {programs}/pgbench -i -h api.test -U app postgres")


def start_pgbouncer(lab: Lab) -> Proxy:
    Path("pgbouncer.ini").write_text(
        f"""[databases]\npostgres = host=api.test user=app password={lab.key}\n[pgbouncer]
        pool_mode = session\nlisten_addr = 127.0.0.1\nunix_socket_dir =\nauth_type = any
        client_tls_sslmode = allow\nclient_tls_cert_file = api.pem\nclient_tls_key_file = api.key
        server_tls_sslmode = verify-full\nserver_tls_ca_file = ca.pem\n"""
    )
    pid = lab.serve("pgbouncer", [*PROXY_CORE, *UNPRIVILEGED, "pgbouncer", "pgbouncer.ini"], BOUNCER_PORT)
    return Proxy("PgBouncer", BOUNCER_PORT, pid, lab.shell([]))
