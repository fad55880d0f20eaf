"""Runs the rules' own tests, and holds every query of the rules and the dashboard to a real scrape."""

import json
import re
import subprocess
from pathlib import Path
from urllib.request import urlopen

subprocess.run(["promtool", "test", "rules", "alerts.test.yaml"], check=True)
rules = Path("alerts.yaml").read_text()
tested = set(re.findall(r"alertname: (\w+)", Path("alerts.test.yaml").read_text()))
assert tested == set(re.findall(r"alert: (\w+)", rules))

panels = json.loads(Path("dashboard.json").read_text())["panels"]
queries = [re.sub(r"\$__\w+", "5m", target["expr"]) for panel in panels for target in panel["targets"]]
as_rules = [{"record": f"panel_{number}", "expr": query} for number, query in enumerate(queries)]
Path("panels.yaml").write_text(json.dumps({"groups": [{"name": "panels", "rules": as_rules}]}))
subprocess.run(["promtool", "check", "rules", "panels.yaml"], check=True)

scrape = urlopen("http://127.0.0.1:9464/metrics").read().decode()
used = " ".join([rules, *queries])
metrics = set(re.findall(r"cellgate_\w+", used))
assert len(metrics) >= 7 and metrics <= set(re.findall(r"^cellgate_\w+", scrape, re.MULTILINE)), metrics
for label, values in re.findall(r'(sign|state|decision)[=!]~?"([\w|]+)"', used):
    assert all(f'{label}="{value}"' in scrape for value in values.split("|")), values
