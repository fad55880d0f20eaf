"""What takes too long for a test: bodies of several gigabytes, and a stream that is silent for ten minutes."""

import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lab import Lab

PIECE = bytes(1_000_000)
PIECES = 4_000
SILENCE_SECONDS = 610


class Origin(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        if self.path == "/silent":
            self.begin(len("before after"))
            self.wfile.write(b"before ")
            time.sleep(SILENCE_SECONDS)
            self.wfile.write(b"after")
            return
        self.begin(len(PIECE) * PIECES)
        for _ in range(PIECES):
            self.wfile.write(PIECE)

    def do_PUT(self) -> None:
        received = str(sum(len(self.rfile.read(len(PIECE))) for _ in range(PIECES))).encode()
        self.begin(len(received))
        self.wfile.write(received)

    def begin(self, length: int) -> None:
        self.send_response_only(200)
        self.send_header("Content-Length", str(length))
        self.end_headers()


def report(lab: Lab) -> None:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("api.pem", "api.key")
    server = ThreadingHTTPServer(("127.0.0.1", 444), Origin)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    cellgate, size, url = lab.start_cellgate(), str(len(PIECE) * PIECES), "https://api.test:444"
    cellgate.run(f"truncate -s {size} sparse")
    silent = f"curl -sS --no-keepalive {url}/silent"
    steps = [("One small request", "curl -sSo /dev/null -w '%{http_code}' https://api.test/small", "200")]
    for version in ("1.1", "2"):
        steps.append((f"4 GB down, HTTP/{version}", f"curl -sS --http{version} {url}/large | wc -c", size))
        steps.append((f"4 GB up, HTTP/{version}", f"curl -sS --http{version} -T sparse {url}/large", size))
    both = f"{silent} --http1.1 >one & {silent} --http2 >two; wait; cat one two"
    steps.append((f"Silent for {SILENCE_SECONDS} s, both versions", both, "before after" * 2))

    print("| Arrived whole | cellgate's peak memory so far |\n|---|---|")
    for title, command, expected in steps:
        printed = cellgate.run(command)
        if printed != expected:
            raise SystemExit(f"{title}: expected {expected!r}, got {printed!r}")
        print(f"| {title} | {cellgate.peak_mebibytes():.0f} MiB |", flush=True)
