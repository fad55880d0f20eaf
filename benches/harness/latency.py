"""What a proxy adds to the time of one request, and of one streamed event, with nothing else in flight."""

import os
import ssl
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median, quantiles

import peers
from cost import HTTP1, Workload
from lab import API_PORT, CORES, EVENTS_PORT, Lab, Proxy
from rounds import heading, interleaved, ratio, row, typical

REQUESTS, EVENTS = 20_000, 1_000


def start_event_origin(lab: Lab) -> None:
    class Events(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            self.send_response_only(200 if self.headers["Authorization"] == f"Bearer {lab.key}" else 401)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            for _ in range(EVENTS):
                time.sleep(0.001)
                event = b"data: %d\n\n" % time.monotonic_ns()
                self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
            self.wfile.write(b"0\r\n\r\n")

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("api.pem", "api.key")
    server = ThreadingHTTPServer(("127.0.0.1", EVENTS_PORT), Events)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    thread = threading.Thread(target=server.serve_forever, daemon=True)
    thread.start()
    os.sched_setaffinity(thread.native_id or 0, CORES[-1:])


def report(lab: Lab, rounds: int) -> None:
    start_event_origin(lab)
    direct = Proxy("no proxy", API_PORT, 0, lab.shell([]))
    proxies = [direct, lab.start_cellgate(), peers.nginx(lab)]

    def request_times(proxy: Proxy) -> list[float]:
        key = f"-H 'Authorization: Bearer {lab.key}'" if proxy is direct else ""
        Workload("", f"--h1 -c 1 --log-file times {key}", HTTP1.path, REQUESTS).send(proxy)
        return [float(took) for took in proxy.run("cut -f3 times && rm times").split()]

    def event_times(proxy: Proxy) -> list[float]:
        key = lab.key if proxy is direct else ""
        return [
            float(took) for took in proxy.run(f"python3 events.py https://api.test:{proxy.events_port} {key}").split()
        ]

    def compare(title: str, times: list[tuple[list[float], ...]], pick: Callable[[list[float]], float]) -> None:
        alone, *through = [[pick(one_round) for one_round in subject] for subject in times]
        ours, theirs = ([took - base for took, base in zip(one, alone, strict=True)] for one in through)
        row(title, typical(alone, "µs"), typical(ours, "µs"), typical(theirs, "µs"), ratio(ours, theirs))

    heading("Wall time", "With no proxy", "cellgate adds", "nginx adds", "Ratio (range)")
    requests = interleaved(proxies, request_times, rounds)
    compare("A request, median", requests, median)
    compare("A request, 99th percentile", requests, lambda times: quantiles(times, n=100)[-1])
    compare("A streamed event, median", interleaved(proxies, event_times, rounds), median)
