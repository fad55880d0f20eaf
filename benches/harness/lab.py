"""The sealed lab: an origin that wants a key, and cellgate, which adds it.

Everything here runs as pid 1 of its own namespaces, so all that it starts ends with it.
"""

import os
import resource
import secrets
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

CORES = sorted(os.sched_getaffinity(0))
PROXY_CORE = ["taskset", "-c", str(CORES[0])]
OTHER_CORE = ["taskset", "-c", str(CORES[-1])]
# Left to choose, the proxies would pick suites that differ twofold in cost.
CIPHER, GROUP = "TLS_AES_128_GCM_SHA256", "X25519"
LARGE_FILE_BYTES, MEDIUM_FILE_BYTES = 100_000_000, 32 << 20
# The origin's ports. The rule for the last has `inspect = false`, so cellgate passes it through.
API_PORT, EVENTS_PORT, PASSED_PORT = 443, 444, 446


@dataclass
class Proxy:
    """A proxy, and a shell on the near side of it."""

    name: str
    port: int
    pid: int
    shell: subprocess.Popen[str]
    passed_port: int = PASSED_PORT
    events_port: int = EVENTS_PORT

    @property
    def url(self) -> str:
        return f"https://api.test:{self.port}"

    def run(self, command: str) -> str:
        assert self.shell.stdin and self.shell.stdout
        print(f"{command}; status=$?; echo; echo END $status", file=self.shell.stdin, flush=True)
        lines: list[str] = []
        while not (line := self.shell.stdout.readline()).startswith("END "):
            if not line:
                raise SystemExit(f"the shell behind {self.name} has gone")
            lines.append(line)
        if line.split()[1] != "0":
            raise SystemExit(f"`{command}` failed behind {self.name}:\n{''.join(lines)}")
        return "".join(lines).strip()

    def cpu_seconds(self) -> float:
        """User and kernel time of all its threads."""
        return time.clock_gettime((~self.pid << 3) | 2)  # what clock_getcpuclockid(3) computes

    def peak_mebibytes(self) -> float:
        return self.mebibytes("VmHWM")

    def mebibytes(self, field: str = "VmRSS") -> float:
        status = dict(line.split(":", 1) for line in Path(f"/proc/{self.pid}/status").read_text().splitlines())
        return int(status[field].split()[0]) / 1024


class Lab:
    # Settings for nginx.
    scratch = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "fastcgi", "proxy", "scgi", "uwsgi"))

    def __init__(self, folder: Path, cellgate: Path) -> None:
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            raise SystemExit("this network has a way out: start the benchmark with benches/run")
        self.folder, self.cellgate = folder, cellgate
        self.key = f"sk-{secrets.token_urlsafe(36)}"
        self.environment = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "KEY": self.key,
            "SSL_CERT_FILE": f"{folder}/ca.pem",
            "CELLGATE_HOME": f"{folder}/state",
        }
        os.chdir(folder)
        folder.chmod(0o755)
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        shutil.copytree(Path(__file__).parent / "clients", "work")
        Path("hosts").write_text("127.0.0.1 localhost api.test\n")
        Path("small").write_text('{"object": "list", "data": []}\n' * 8)
        Path("large").write_bytes(os.urandom(LARGE_FILE_BYTES))
        Path("medium").write_bytes(os.urandom(MEDIUM_FILE_BYTES))
        Path("policy.toml").write_text(
            'version = 1\nupstream.ca_files = ["ca.pem"]\nsecret.key = { from = "env:KEY", inject = "bearer" }\n'
            '[[allow]]\nprograms = ["h2load", "curl", "python3"]\nhosts = ["api.test"]\n'
            f'ports = [{API_PORT}, {EVENTS_PORT}]\naddresses = ["127.0.0.1/32"]\nsecret = "key"\n'
            f'[[allow]]\nprograms = ["h2load"]\nhosts = ["api.test"]\nports = [{PASSED_PORT}]\n'
            'addresses = ["127.0.0.1/32"]\ninspect = false\n'
        )
        new_certificate = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        for command in (
            "ip link set lo up",
            "mount --bind hosts /etc/hosts",
            "mount -t tmpfs lab /run",
            f"{new_certificate} -subj /CN=lab -keyout ca.key -out ca.pem",
            f"{new_certificate} -subj /CN=api.test -keyout api.key -out api.pem -CA ca.pem -CAkey ca.key"
            " -addext subjectAltName=DNS:api.test -addext basicConstraints=CA:FALSE",
        ):
            subprocess.run(command.split(), check=True, capture_output=True, env=self.environment)

        keyed = f'listen {API_PORT} ssl backlog=4096; if ($http_authorization != "Bearer {self.key}") {{ return 401; }}'
        servers = f"access_log off; root {folder}; server {{ {keyed} location /text {{ gzip_static always; }} }}"
        self.nginx("origin", OTHER_CORE, API_PORT, f"{servers} server {{ listen {PASSED_PORT} ssl; }}")

    def run_command(self, policy: str = "policy.toml") -> list[str]:
        return [str(self.cellgate), "run", "--policy", f"{self.folder}/{policy}", "--"]

    def start_cellgate(self, cores: list[str] = PROXY_CORE, policy: str = "policy.toml") -> Proxy:
        shell = self.shell([*cores, *self.run_command(policy)])
        return Proxy("cellgate", API_PORT, shell.pid, shell)

    def shell(self, prefix: list[str]) -> subprocess.Popen[str]:
        command = [*prefix, *OTHER_CORE, "sh"]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd="work", env=self.environment)

    def serve(self, name: str, command: list[str], port: int) -> int:
        """Starts a server, with its output in a file, and gives its process id once it listens."""
        with Path(f"{name}.out").open("w") as output:
            server = subprocess.Popen(command, env=self.environment, stdout=output, stderr=output)
        for _ in range(1200):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return server.pid
            if server.poll() is not None:
                break
            time.sleep(0.05)
        raise SystemExit(f"{name} did not listen on port {port}:\n{Path(f'{name}.out').read_text()}")

    def nginx(self, name: str, core: list[str], port: int, servers: str) -> int:
        Path(f"{name}.conf").write_text(
            f"""daemon off; master_process off; user root; pid {name}.pid; events {{ worker_connections 8000; }}
            http {{
                {self.scratch} keepalive_requests 1000000000; keepalive_timeout 1h; open_file_cache max=10;
                ssl_certificate api.pem; ssl_certificate_key api.key; ssl_protocols TLSv1.3;
                ssl_conf_command Ciphersuites {CIPHER}; ssl_ecdh_curve {GROUP}; ssl_session_tickets off;
                {servers}
            }}"""
        )
        return self.serve(name, [*core, "nginx", "-e", "stderr", "-p", str(self.folder), "-c", f"{name}.conf"], port)
