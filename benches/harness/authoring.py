"""How `policy check` and `policy diff` grow with the number of path rules on one host."""

import subprocess
import time
from functools import partial
from pathlib import Path

from lab import Lab
from rounds import heading, interleaved, ratio, row, typical

COUNTS = (1_000, 10_000)
# Each with the status that it exits with.
COMMANDS = {
    "`policy check`": ("check old-{0}.toml", 0),
    "`policy diff`, with one rule changed": ("diff old-{0}.toml one-{0}.toml", 1),
    "`policy diff`, with every rule changed": ("diff old-{0}.toml all-{0}.toml", 1),
}


def report(lab: Lab, rounds: int) -> None:
    for count in COUNTS:
        rule = '[[allow]]\nprograms = "curl"\nhosts = "api.test"\nmethods = "GET"\npaths = "/v1/{}/**"\n'
        text = "version = 1\n" + "".join(rule.format(number) for number in range(count))
        Path(f"old-{count}.toml").write_text(text)
        Path(f"one-{count}.toml").write_text(text.replace("/v1/500/", "/v2/500/"))
        Path(f"all-{count}.toml").write_text(text.replace("GET", "PUT"))

    def milliseconds(words: str, status: int, count: int) -> float:
        start = time.perf_counter()
        command = [str(lab.cellgate), "policy", *words.format(count).split()]
        run = subprocess.run(command, capture_output=True, text=True, env=lab.environment)
        if run.returncode != status or "too many" in run.stdout:
            raise SystemExit(f"{command} gave {run.returncode}: {run.stdout[:500]}{run.stderr[:500]}")
        return (time.perf_counter() - start) * 1e3

    heading("Wall time", *(f"{count:,} rules" for count in COUNTS), "Ratio (range)")
    for title, (words, status) in COMMANDS.items():
        few, many = interleaved(COUNTS, partial(milliseconds, words, status), rounds)
        row(title, typical(few, "ms"), typical(many, "ms"), ratio(many, few))
