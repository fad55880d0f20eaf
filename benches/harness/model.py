"""What it costs to hold and examine a model request of 1 MiB, under the `anthropic` preset."""

import json
import subprocess
from pathlib import Path
from statistics import median

from cost import H2LOAD
from lab import OTHER_CORE, Lab, Proxy
from rounds import heading, interleaved, row, typical

PORT, REQUESTS = 447, 100


def conversation() -> str:
    """Turns of an agent at work: a line of talk, a tool's use, and 2 KB of source code as its result."""
    code = 'fn main() {\n    println!("A line of the file that was read, which is {} long", 50);\n}\n' * 22
    use = {"type": "tool_use", "id": "toolu_1", "name": "Read", "input": {"file_path": "/work/src/main.rs"}}
    turn = [
        {"role": "assistant", "content": [{"type": "text", "text": "I will read the next file."}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": code}]},
    ]
    turns = (1 << 20) // len(json.dumps(turn)) + 1
    return json.dumps({"model": "any", "max_tokens": 1000, "messages": turn * turns})


def report(lab: Lab, rounds: int) -> None:
    Path("work/conversation").write_text(conversation())
    # nginx reads a whole body only to pass it on.
    answer = "server { listen unix:model.socket; return 200 '{}'; }"
    front = f"server {{ listen {PORT} ssl; location / {{ proxy_pass http://unix:model.socket; }} }}"
    lab.nginx("model", OTHER_CORE, PORT, f"client_max_body_size 0; client_body_buffer_size 2m; {answer} {front}")
    preset = subprocess.check_output([lab.cellgate, "policy", "presets", "anthropic"], text=True).split("[[test]]")[0]
    preset = preset.replace("api.anthropic.com", "api.test").replace("env:ANTHROPIC_API_KEY", "env:KEY")
    preset = preset.replace("[[allow]]\n", f'[[allow]]\nports = [{PORT}]\naddresses = ["127.0.0.1"]\n')
    preset = f'upstream.ca_files = ["ca.pem"]\n{preset}'
    policies = {
        "Without the preset's `[[deny]]`, streamed": preset.split("[[deny]]")[0],
        "Under the preset": preset,
        "With a limit on tokens too": f'{preset}[[limit]]\nhosts = ["api.test"]\ntokens = 1_000_000_000_000\n',
    }
    proxies = [Proxy("no proxy", PORT, 0, lab.shell([]))]
    for number, text in enumerate(policies.values()):
        Path(f"model-{number}.toml").write_text(text)
        proxies.append(lab.start_cellgate(policy=f"model-{number}.toml"))

    direct, *through = interleaved(proxies, microseconds, rounds)
    heading("A model request of 1 MiB", "Wall time", "More than with no proxy", "More than streamed")
    for title, times in zip(policies, through, strict=True):
        added = ([took - base for took, base in zip(times, bases, strict=True)] for bases in (direct, through[0]))
        row(title, typical(times, "µs"), *(typical(figures, "µs") for figures in added))


def microseconds(proxy: Proxy) -> float:
    options = f"--h1 -n {REQUESTS} -d conversation -H 'Content-Type: application/json' --log-file times"
    printed = proxy.run(f"{H2LOAD} {options} https://api.test:{PORT}/v1/messages")
    if f"status codes: {REQUESTS} 2xx" not in printed:
        raise SystemExit(f"not every request through {proxy.name} arrived:\n{printed}")
    return median(float(took) for took in proxy.run("cut -f3 times && rm times").split())
