"""1 GB over SSH, from a cell and without one. Nothing is pinned: the client, cellgate and sshd share all cores."""

import os
import subprocess
import time
from functools import partial
from pathlib import Path

from lab import Lab, Proxy
from rounds import heading, interleaved, ratio, row, typical

PORT, BYTES = 2222, 1_000_000_000
SSH = f"ssh -o BatchMode=yes -p {PORT} root@api.test"
WORKLOADS = {
    "Download": f"{{ssh}} 'head -c {BYTES} /dev/zero' </dev/null | wc -c",
    "Upload": f"head -c {BYTES} /dev/zero | {{ssh}} wc -c",
}


def report(lab: Lab, rounds: int) -> None:
    start_sshd(lab)
    Path("ssh.toml").write_text(
        'version = 1\nupstream.known_hosts = "known_hosts"\n'
        'secret.key = { from = "file:ssh_key", inject = { ssh = "root" } }\n'
        f'[[allow]]\nprograms = ["ssh"]\nhosts = ["api.test"]\nports = [{PORT}]\n'
        'addresses = ["127.0.0.1/32"]\nsecret = "key"\n'
    )
    own = f"{SSH} -i {lab.folder}/ssh_key -o UserKnownHostsFile={lab.folder}/known_hosts"
    cell, host = shell(lab, "cellgate", lab.run_command("ssh.toml")), shell(lab, "no proxy", [])
    # A cell's ssh is set to AES-GCM, which is faster than its own first choice.
    ways = [(cell, SSH), (host, own), (host, f"{own} -c aes128-gcm@openssh.com")]
    heading("1 GB over SSH", "From a cell", "Direct", "Against it (range)", "Direct with AES-GCM", "Against it (range)")
    for title, command in WORKLOADS.items():
        ours, usual, fastest = interleaved(ways, partial(seconds, command), rounds)
        against = [text for direct in (usual, fastest) for text in (typical(direct, "s"), ratio(ours, direct))]
        row(title, typical(ours, "s"), *against)


def seconds(command: str, way: tuple[Proxy, str]) -> float:
    proxy, ssh = way
    started = time.perf_counter()
    if (counted := proxy.run(command.format(ssh=ssh))) != str(BYTES):
        raise SystemExit(f"{counted} of {BYTES} bytes arrived with {proxy.name}")
    return time.perf_counter() - started


def shell(lab: Lab, name: str, prefix: list[str]) -> Proxy:
    pipe = subprocess.PIPE
    process = subprocess.Popen([*prefix, "sh"], stdin=pipe, stdout=pipe, text=True, cwd="work", env=lab.environment)
    return Proxy(name, PORT, process.pid, process)


def start_sshd(lab: Lab) -> None:
    for key in ("ssh_key", "host_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    Path("known_hosts").write_text(f"[api.test]:{PORT} {Path('host_key.pub').read_text()}")
    Path("sshd_config").write_text(
        f"Port {PORT}\nHostKey {lab.folder}/host_key\nAuthorizedKeysFile {lab.folder}/ssh_key.pub\n"
        "StrictModes no\nPidFile none\n"
    )
    os.makedirs("/run/sshd", exist_ok=True)
    lab.serve("sshd", ["/usr/sbin/sshd", "-D", "-e", "-f", f"{lab.folder}/sshd_config"], PORT)
