"""unread.py PORT COUNT: begins downloads that it never reads, and leaves them open in a child process."""

import os
import signal
import socket
import ssl
import sys

port, count = map(int, sys.argv[1:])
tls = ssl.create_default_context()
held = []
for _ in range(count):
    held.append(stream := tls.wrap_socket(socket.create_connection(("api.test", port)), server_hostname="api.test"))
    stream.sendall(b"GET /large HTTP/1.1\r\nHost: api.test\r\n\r\n")
    if not stream.recv(12).startswith(b"HTTP/1.1 200"):
        raise SystemExit("a download did not begin")
if child := os.fork():
    print(child, flush=True)
    os._exit(0)
signal.pause()
