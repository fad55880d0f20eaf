"""What the platform's tests share: a gateway's process, an origin that counts, and a job's way to it."""

import atexit
import ssl
import subprocess
import sys
import threading
from http.client import HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from cellgate import Client, OpenCell

CHAIN, KEY, ROOTS = sys.argv[1:]
URL = "https://gateway.test:7070"
POLICY = """
version = 1
secret.key = { from = "supplied", inject = "bearer", env = "API_KEY" }

[[allow]]
programs = ["*"]
hosts = ["api.test"]
ports = [8443]
addresses = ["127.0.0.0/8"]
secret = "key"
"""


def order(*words: str) -> str:
    return subprocess.run(["cellgate", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


def serve() -> subprocess.Popen[bytes]:
    api = ["--api", "127.0.0.1:7070", "--api-cert", CHAIN, "--api-key", KEY]
    process = subprocess.Popen(["cellgate", "serve", "--ceiling", "policy.toml", *api])
    atexit.register(process.kill)
    return process


def client(role: str) -> Client:
    return Client(URL, order("token", "create", role, "--role", role), tls=ssl.create_default_context(cafile=ROOTS))


def start_origin() -> list[tuple[str, str]]:
    """Gives the path and the key of each request, as it arrives."""
    seen: list[tuple[str, str]] = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self) -> None:
            seen.append((self.path, self.headers["Authorization"].removeprefix("Bearer ")))
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    server, tls = Server(("127.0.0.1", 8443), Handler), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(CHAIN, KEY)
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return seen


class Job:
    """A sandbox's client. It keeps its connection for as long as it may, and never repeats a request."""

    def __init__(self, cell: OpenCell) -> None:
        tls = ssl.create_default_context(cadata=cell.ca_pem)
        self.connection = HTTPSConnection(urlsplit(cell.env["HTTPS_PROXY"]).netloc, context=tls, timeout=60)
        self.connection.set_tunnel("api.test", 8443)
        self.headers = {"Authorization": f"Bearer {cell.env['API_KEY']}"}

    def get(self, path: str) -> int:
        self.connection.request("GET", path, headers=self.headers)
        answer = self.connection.getresponse()
        answer.read()
        return answer.status
