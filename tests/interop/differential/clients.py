"""Fetches each case in cases.json with one client, and prints what it got."""

import json
import ssl
import subprocess
import sys
import zlib
from pathlib import Path

SHOWN = ["etag", "x-amz-checksum-crc32", "content-range", "x-seen", "x-119"]


def summary(status, is_whole, body, headers):
    shown = ascii({name: headers[name] for name in SHOWN if name in headers})
    return f"{status} {'whole' if is_whole else 'broken'} {len(body)} {zlib.crc32(body):x} {shown}"


def curl(case, url, options):
    Path("upload").write_bytes(bytes(case["upload"]))
    command = ["curl", "-s", *options, "-H", "Expect:", "-w", "%{http_code} %{exitcode} %{header_json}\\n;"]
    if case["upload"]:
        command += ["--data-binary", "@upload"]
    if case["method"] == "HEAD":
        command += ["--head"]
    if "gzip" in case["headers"].get("accept-encoding", ""):
        command += ["--compressed"]
    for name, value in case["headers"].items():
        command += ["-H", f"{name}: {value}"]
    files = [Path(f"body-{number}") for number in range(case["times"])]
    for file in files:
        file.write_bytes(b"")
        command += ["-o", file, url]
    printed = subprocess.run(command, capture_output=True, check=False).stdout.decode("latin-1")
    for file, written in zip(files, printed.split("\n;"), strict=False):
        status, code, headers = written.split(" ", 2)
        headers = {
            name: [value.strip() for value in values] for name, values in json.loads(headers, strict=False).items()
        }
        yield summary(int(status), code == "0", b"" if case["method"] == "HEAD" else file.read_bytes(), headers)


def library(case, begin, pieces):
    for _ in range(case["times"]):
        status, headers, body = 0, {}, bytearray()
        try:
            with begin() as response:
                status, headers = response.status_code, response.headers
                for piece in pieces(response):
                    body += piece
        except Exception:  # noqa: BLE001 - each library has its own
            yield summary(status, False, body, headers)
        else:
            yield summary(status, True, body, headers)


def with_requests(case, url):
    import requests

    with requests.Session() as session:
        options = {"data": bytes(case["upload"]), "headers": case["headers"], "stream": True}
        yield from library(
            case, lambda: session.request(case["method"], url, **options), lambda it: it.iter_content(4096)
        )


def with_httpx(case, url):
    import httpx

    with httpx.Client(http2=True, timeout=10, verify=CONTEXT) as client:
        options = {"content": bytes(case["upload"]), "headers": case["headers"]}
        yield from library(case, lambda: client.stream(case["method"], url, **options), lambda it: it.iter_bytes())


CLIENTS = {
    "curl-http1": lambda case, url: curl(case, url, ["--http1.1"]),
    "curl-http2": lambda case, url: curl(case, url, ["--http2"]),
    "requests": with_requests,
    "httpx": with_httpx,
}
CONTEXT = ssl.create_default_context()

for case in json.loads(Path("cases.json").read_text()):
    results = CLIENTS[sys.argv[1]](case, f"https://{case['name']}.api.test:{case['port']}/{case['name']}")
    print(case["port"], case["name"], " | ".join(results))
