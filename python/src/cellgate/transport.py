"""One HTTP call to a gateway, repeated while it restarts.

It takes no proxy from the environment and follows no redirect, so a token or a secret goes only to the URL given.
"""

import ipaddress
import json
import os
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from .errors import ApiError, Unreachable

T = TypeVar("T")
BROKEN = (OSError, HTTPException)
UNAVAILABLE = 503
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 1.0
# An upgrade holds calls back, and a stream of events says something every 15 seconds.
SILENCE = 90.0


class Transport:
    def __init__(self, url: str | None, token: str | None, tls: ssl.SSLContext | None, patience: float) -> None:
        self._url, self._patience = urlsplit(url or ""), patience
        self._headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        if url is not None and (self._url.scheme not in ("http", "https") or not self._url.hostname):
            raise ValueError("write the gateway's URL as https://HOST:PORT, or give none for its Unix socket")
        if self._url.scheme == "http" and not _is_loopback(self._url.hostname or ""):
            raise ValueError("tokens and secrets would travel in the clear. Use https://, or a loopback address")
        self._tls = tls or (ssl.create_default_context() if self._url.scheme == "https" else None)

    def call(self, method: str, path: str, body: Mapping[str, Any] | None = None, *, repeatable: bool = True) -> Any:
        """One that is not `repeatable` is tried again only if it was never sent."""

        def attempt() -> Any:
            connection = self._connect()
            try:
                with self._exchange(connection, method, path, body) as answer:
                    return json.loads(answer.read())
            except BROKEN as cause:
                if repeatable:
                    raise
                raise Unreachable(f"the gateway did not answer {method} {path}: {cause}") from cause

        return self.persist(attempt)

    @contextmanager
    def stream(self, path: str) -> Iterator[HTTPResponse]:
        with self._exchange(self._connect(), "GET", path, None) as answer:
            yield answer

    def persist(self, attempt: Callable[[], T]) -> T:
        """Repeats `attempt` while the gateway is away, or is shutting down."""
        deadline, pause = time.monotonic() + self._patience, FIRST_PAUSE
        while True:
            try:
                return attempt()
            except ApiError as refusal:
                if refusal.status != UNAVAILABLE or time.monotonic() >= deadline:
                    raise
            except BROKEN as cause:
                is_final = isinstance(cause, PermissionError | ssl.SSLCertVerificationError)
                if is_final or time.monotonic() >= deadline:
                    where = self._url.netloc or _socket_path()
                    raise Unreachable(f"cannot reach the gateway at {where}: {cause}") from cause
            time.sleep(pause)
            pause = min(pause * 2, LONGEST_PAUSE)

    def _connect(self) -> HTTPConnection:
        if not self._url.netloc:
            return _over_unix_socket()
        if self._url.scheme == "https":
            connection: HTTPConnection = HTTPSConnection(self._url.netloc, timeout=SILENCE, context=self._tls)
        else:
            connection = HTTPConnection(self._url.netloc, timeout=SILENCE)
        connection.connect()
        return connection

    @contextmanager
    def _exchange(
        self, connection: HTTPConnection, method: str, path: str, body: Mapping[str, Any] | None
    ) -> Iterator[HTTPResponse]:
        text = None if body is None else json.dumps(body, default=dict).encode()
        headers = {**self._headers, "Content-Type": "application/json"}
        with closing(connection):
            connection.request(method, self._url.path.rstrip("/") + path, text, headers)
            with connection.getresponse() as answer:
                if answer.status != 200:
                    raise _refusal(answer)
                yield answer


def _refusal(answer: HTTPResponse) -> ApiError:
    try:
        failure = json.loads(answer.read())
        return ApiError(answer.status, failure["code"], failure["message"])
    except (ValueError, LookupError, TypeError):
        return ApiError(answer.status, "failed", f"status {answer.status} came from something other than a gateway")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _socket_path() -> Path:
    usual = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "cellgate"
    return Path(os.environ.get("CELLGATE_HOME") or usual) / "control/serve.sock"


def _over_unix_socket() -> HTTPConnection:
    connection, path = HTTPConnection("cellgate"), _socket_path()
    # Through its folder, since a socket's path may be only 107 bytes long.
    folder = os.open(path.parent, os.O_PATH)
    connection.sock = socket.socket(socket.AF_UNIX)
    try:
        connection.sock.settimeout(SILENCE)
        connection.sock.connect(f"/proc/self/fd/{folder}/{path.name}")
    except OSError:
        connection.close()
        raise
    finally:
        os.close(folder)
    return connection
