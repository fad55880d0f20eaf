"""A dial to a public address that no rule lists, which must be none of this machine's, as its interfaces grow."""

import subprocess
from dataclasses import replace
from pathlib import Path

from cost import CONNECTION
from lab import OTHER_CORE, Lab
from rounds import heading, interleaved, ratio, row, typical

# It exists only here, in a namespace of the lab's. No rule would admit an address of the lab's own.
ORIGIN, INTERFACES = "11.0.0.2", 500


def report(lab: Lab, rounds: int) -> None:
    def ip(*commands: str, place: str = "") -> None:
        batch = "".join(f"{command}\n" for command in commands)
        subprocess.run(f"ip {place} -batch -".split(), input=batch, text=True, check=True, env=lab.environment)

    ip(
        "netns add far",
        "link add near type veth peer far netns far",
        "addr add 11.0.0.1/30 dev near",
        "link set near up",
    )
    ip(f"addr add {ORIGIN}/30 dev far", "link set far up", place="-n far")
    Path("far.conf").write_text(
        f"daemon off; master_process off; user root; pid far.pid; events {{}} http {{ access_log off; {lab.scratch}"
        f" server {{ listen {ORIGIN}:80; keepalive_timeout 0; return 200; }} }}"
    )
    nginx = ["nginx", "-e", "stderr", "-p", str(lab.folder), "-c", "far.conf"]
    origin = subprocess.Popen(["ip", "netns", "exec", "far", *OTHER_CORE, *nginx], env=lab.environment)
    with Path("hosts").open("a") as hosts:
        print(ORIGIN, "far.test", file=hosts)
    Path("far.toml").write_text('version = 1\n[[allow]]\nprograms = ["*"]\nhosts = ["far.test"]\nports = [80]\n')
    proxy = lab.start_cellgate(policy="far.toml")
    proxy.run("curl -sf --retry 5 --retry-all-errors http://far.test/")
    dial = replace(CONNECTION, options="--h1 -c 1", path="", origin="http://far.test")

    def microseconds(extra: int) -> float:
        for number in range(0, extra, 2):
            addresses = (f"addr add 10.{end}.{number // 2}.1/24 dev v{number + end}" for end in (0, 1))
            ip(f"link add v{number} group 7 type veth peer v{number + 1}", *addresses)
        cost = dial.cost(proxy)
        if extra:
            ip("link delete group 7")
        return cost

    few, many = interleaved([0, INTERFACES], microseconds, rounds)
    heading("Proxy CPU time", "1 interface", f"{INTERFACES} more", "Ratio (range)")
    row("A request with a dial of its own", typical(few, "µs"), typical(many, "µs"), ratio(many, few))
    origin.terminate()
    ip("link delete near")
