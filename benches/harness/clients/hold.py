"""hold.py PORT COUNT [FILE]: makes a request on each connection, reads its start, and leaves them open in a child."""

import os
import signal
import socket
import ssl
import sys

port, count = map(int, sys.argv[1:3])
file = sys.argv[3] if len(sys.argv) > 3 else "small"
tls = ssl.create_default_context()
held = []
for _ in range(count):
    held.append(stream := tls.wrap_socket(socket.create_connection(("api.test", port)), server_hostname="api.test"))
    stream.sendall(f"GET /{file} HTTP/1.1\r\nHost: api.test\r\n\r\n".encode())
    if not stream.recv(4096).startswith(b"HTTP/1.1 200"):
        raise SystemExit("a request did not arrive with its key")
if child := os.fork():
    print(child, flush=True)
    os._exit(0)
signal.pause()
