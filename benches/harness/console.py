"""How soon the console's page shows a week of a fleet, and then each new record."""

import json
import os
import random
import subprocess
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from lab import Lab
from rounds import heading, row, typical

CELLS, RECORDS, NEW_RECORDS = 50, 1_000_000, 10
PYTHON = f"{os.environ['CELLGATE_TOOLS']}/log/bin/python"


def write_week(logs: Path) -> int:
    """Requests and their outcomes, with no hashes, which the overview does not read. Gives the number of denials."""
    logs.mkdir(parents=True)
    chance, each, denied = random.Random(1), RECORDS // CELLS, 0
    times = [datetime.now(UTC) - timedelta(days=7) * (1 - seq / each) for seq in range(each)]
    stamps = [moment.isoformat(timespec="milliseconds").replace("+00:00", "Z") for moment in times]
    for cell in (f"agent-{number}" for number in range(CELLS)):
        lines, is_open = [], False
        for seq, stamp in enumerate(stamps, 1):
            fields: dict[str, object] = {"program": "/usr/bin/node", "matched": ["node"], "port": 443}
            if is_open:
                fields = {"event": "outcome", "answers": seq - 1, "address": "203.0.113.7", "status": 200}
                fields |= {"bytes_out": chance.randrange(50_000), "bytes_in": 2_000, "duration_ms": 210}
            elif chance.randrange(50):
                fields |= {"event": "request", "decision": "allow", "host": f"api-{chance.randrange(8)}.example"}
                fields |= {"method": "POST", "path": f"/v1/items/{seq}", "rule": "model", "secret": "model"}
            else:
                fields |= {"event": "connection", "decision": "deny", "reason": "host_not_allowed"}
                fields |= {"host": f"www.site-{chance.randrange(40)}.example"}
                denied += 1
            is_open = fields.get("decision") == "allow"
            record = {"v": 1, "seq": seq, "time": stamp, "cell": cell, **fields, "prev": "0" * 64}
            lines.append(json.dumps(record, separators=(",", ":")) + "\n")
        (logs / f"{cell}.jsonl").write_text("".join(lines))
    return denied


def report(lab: Lab, rounds: int) -> None:
    environment = {**lab.environment, "CELLGATE_HOME": f"{lab.folder}/week"}
    denied = write_week(lab.folder / "week/logs")
    pipe, script = subprocess.PIPE, Path(__file__).parent / "clients/watcher.py"
    with subprocess.Popen([PYTHON, script], stdin=pipe, stdout=pipe, text=True, env=environment) as browser:

        def look(link: str, text: str) -> float:
            """The time when the page had that text."""
            assert browser.stdin and browser.stdout
            print(json.dumps([link, text]), file=browser.stdin, flush=True)
            return float(browser.stdout.readline())

        look("about:blank", "")
        cold, warm, live = [], [], []
        for turn in range(rounds):
            start = time.time()
            console = subprocess.Popen([lab.cellgate, "console"], stdout=pipe, text=True, env=environment)
            try:
                assert console.stdout
                link = console.stdout.readline().strip()
                cold.append((look(link, f"{denied:,}denied") - start) * 1000)
                start = time.time()
                warm.append((look(link, f"{denied:,}denied") - start) * 1000)
                if turn == rounds - 1:
                    cell = subprocess.Popen(
                        [*lab.run_command(), "sh"], stdin=pipe, stderr=subprocess.DEVNULL, cwd="work", env=environment
                    )
                    assert cell.stdin
                    for number in range(NEW_RECORDS + 1):
                        time.sleep(random.random())
                        start = time.time()
                        os.write(cell.stdin.fileno(), b"curl -so /dev/null https://new.test/\n")
                        live.append((look("", f"{denied + number + 1:,}denied") - start) * 1000)
                    cell.communicate()
            finally:
                console.terminate()
                console.wait()

    heading(f"The console, with {RECORDS:,} records of {CELLS} cells", "Median", "Slowest")
    for name, figures in {
        "From starting `cellgate console` to the first screen": cold,
        "The first screen in another tab": warm,
        "From starting `curl` in a cell to the new count of denials": live[1:],
    }.items():
        row(name, typical(figures, "ms"), typical([max(figures)], "ms"))
