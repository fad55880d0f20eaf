"""The sealed lab: an origin that wants a key, and the two proxies that add it.

Everything here runs as pid 1 of its own namespaces, so all that it starts ends with it.
"""

import os
import secrets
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
LARGE_FILE_BYTES = 100_000_000


@dataclass
class Proxy:
    """A proxy, and a shell on the near side of it."""

    name: str
    url: str
    pid: int
    shell: subprocess.Popen[str]

    def run(self, command: str) -> str:
        assert self.shell.stdin and self.shell.stdout
        print(f"{command}; echo; echo END $?", file=self.shell.stdin, flush=True)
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
        status = dict(line.split(":", 1) for line in Path(f"/proc/{self.pid}/status").read_text().splitlines())
        return int(status["VmHWM"].split()[0]) / 1024


class Lab:
    def __init__(self, folder: Path, cellgate: Path) -> None:
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            raise SystemExit("this network has a way out: start the benchmark with benches/run")
        self.folder, self.cellgate = folder, cellgate
        self.key = f"sk-{secrets.token_urlsafe(36)}"
        self.environment = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "KEY": self.key,
            "CELLGATE_HOME": f"{folder}/state",
        }
        os.chdir(folder)
        Path("work").mkdir()
        Path("hosts").write_text("127.0.0.1 localhost api.test\n")
        Path("small").write_text('{"object": "list", "data": []}\n' * 8)
        Path("large").write_bytes(os.urandom(LARGE_FILE_BYTES))
        Path("policy.toml").write_text(
            'version = 1\nupstream.ca_files = ["ca.pem"]\nsecret.key = { from = "env:KEY", inject = "bearer" }\n'
            '[[allow]]\nprograms = ["h2load", "curl"]\nhosts = ["api.test"]\nports = [443, 444]\n'
            'addresses = ["127.0.0.1/32"]\nsecret = "key"\n'
        )
        new_certificate = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        for command in (
            "ip link set lo up",
            "mount --bind hosts /etc/hosts",
            f"{new_certificate} -subj /CN=lab -keyout ca.key -out ca.pem",
            f"{new_certificate} -subj /CN=api.test -keyout api.key -out api.pem -CA ca.pem -CAkey ca.key"
            " -addext subjectAltName=DNS:api.test -addext basicConstraints=CA:FALSE",
        ):
            subprocess.run(command.split(), check=True, capture_output=True, env=self.environment)

        origin = f'access_log off; root {folder}; if ($http_authorization != "Bearer {self.key}") {{ return 401; }}'
        self._nginx("origin", OTHER_CORE, 443, f"server {{ listen 443 ssl; {origin} }}")

    def run_command(self) -> list[str]:
        return [str(self.cellgate), "run", "--policy", f"{self.folder}/policy.toml", "--"]

    def start_cellgate(self) -> Proxy:
        shell = self._shell([*PROXY_CORE, *self.run_command()])
        return Proxy("cellgate", "https://api.test", shell.pid, shell)

    def start_nginx(self) -> Proxy:
        """Does the same job: ends TLS, adds the key, verifies the origin, keeps connections and logs each request."""
        config = f"""
            upstream origin {{ server 127.0.0.1:443; keepalive 128; keepalive_requests 1000000000; }}
            server {{
                listen 8443 ssl http2; access_log access.log;
                location / {{
                    proxy_pass https://origin; proxy_http_version 1.1; proxy_buffering off; proxy_buffer_size 64k;
                    proxy_buffers 8 64k; proxy_set_header Host api.test; proxy_set_header Connection "";
                    proxy_set_header Authorization "Bearer {self.key}";
                    proxy_ssl_verify on; proxy_ssl_trusted_certificate ca.pem; proxy_ssl_protocols TLSv1.3;
                    proxy_ssl_name api.test; proxy_ssl_server_name on;
                }}
            }}"""
        return Proxy("nginx", "https://api.test:8443", self._nginx("proxy", PROXY_CORE, 8443, config), self._shell([]))

    def _shell(self, prefix: list[str]) -> subprocess.Popen[str]:
        command = [*prefix, *OTHER_CORE, "sh"]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd="work", env=self.environment)

    def _nginx(self, name: str, core: list[str], port: int, servers: str) -> int:
        scratch = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "fastcgi", "proxy", "scgi", "uwsgi"))
        Path(f"{name}.conf").write_text(
            f"""daemon off; master_process off; user root; pid {name}.pid; events {{ worker_connections 1000; }}
            http {{
                {scratch} keepalive_requests 1000000000; open_file_cache max=10;
                ssl_certificate api.pem; ssl_certificate_key api.key; ssl_protocols TLSv1.3;
                ssl_conf_command Ciphersuites {CIPHER}; ssl_ecdh_curve {GROUP};
                {servers}
            }}"""
        )
        command = [*core, "nginx", "-e", "stderr", "-p", str(self.folder), "-c", f"{name}.conf"]
        nginx = subprocess.Popen(command, env=self.environment)
        for _ in range(200):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return nginx.pid
            time.sleep(0.05)
        raise SystemExit(f"nginx did not listen on port {port}")
