"""The routes of the API, as methods."""

import json
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from http.client import HTTPResponse, IncompleteRead
from typing import Unpack
from urllib.parse import quote, urlencode

from .errors import ApiError
from .models import Cell, CellOptions, Event, OpenCell, Question, Usage
from .transport import BROKEN, FIRST_PAUSE, Transport


class Client:
    """One gateway: at `url` with a `token`, or with neither on this user's Unix socket. Threads can share it.

    While the gateway is away, a call is repeated for `patience` seconds. `tls` says which roots to trust.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        tls: ssl.SSLContext | None = None,
        patience: float = 30,
    ) -> None:
        self._transport = Transport(url, token, tls, patience)

    @contextmanager
    def cell(self, name: str, policy: str, **options: Unpack[CellOptions]) -> Iterator[OpenCell]:
        """Makes a cell, and deletes it when the block ends. Give it a `ttl` too, in case this process dies."""
        made = self.put_cell(name, policy, **options)
        try:
            yield made
        finally:
            self.delete_cell(name)

    def put_cell(self, name: str, policy: str, **options: Unpack[CellOptions]) -> OpenCell:
        """Makes a cell, or brings the one of this name into line. `policy` is the text of a policy."""
        return OpenCell.from_json(self._transport.call("PUT", _path("cells", name), {"policy": policy, **options}))

    def get_cell(self, name: str) -> Cell:
        return Cell.from_json(self._transport.call("GET", _path("cells", name)))

    def cells(self, labels: Mapping[str, str] | None = None) -> list[Cell]:
        """Those that have each of `labels`."""
        query = urlencode([("label", f"{key}={value}") for key, value in (labels or {}).items()])
        return [Cell.from_json(cell) for cell in self._transport.call("GET", f"/v1/cells?{query}")["cells"]]

    def delete_cell(self, name: str) -> None:
        """Leaves only its log. A cell that has gone already is no error."""
        try:
            self._transport.call("DELETE", _path("cells", name))
        except ApiError as refusal:
            if refusal.code != "not_found":
                raise

    def set_secret(self, cell: str, secret: str, value: str) -> None:
        """Replaces a supplied secret. The cell's next request carries it."""
        self._transport.call("PUT", _path("cells", cell, "secrets", secret), {"value": value})

    def revoke(self, cell: str) -> int:
        """Cuts a cell off for its life, and gives the number of connections that were open."""
        return int(self._transport.call("POST", _path("cells", cell, "revoke"))["cut"])

    def questions(self) -> list[Question]:
        waiting = self._transport.call("GET", "/v1/questions")["questions"]
        return [Question(question["id"], question["summary"], question) for question in waiting]

    def approve(self, question: str, *, always: bool = False, seconds: int | None = None) -> None:
        """Lets through what the question with this id holds: once, for some seconds, or for the cell's life."""
        self._answer(question, "approve", always, seconds)

    def reject(self, question: str, *, always: bool = False, seconds: int | None = None) -> None:
        self._answer(question, "reject", always, seconds)

    def usage(self, by: str = "cell", since: str | None = None) -> list[Usage]:
        """`by` is `cell` or `label:KEY`. `since` is a time in RFC 3339, or an age such as `7d`."""
        query = urlencode({"by": by} | ({} if since is None else {"since": since}))
        return [Usage.from_json(row) for row in self._transport.call("GET", f"/v1/usage?{query}")["usage"]]

    def events(self, after: int | None = None, *, follow: bool = True) -> Iterator[Event]:
        """Every record after a cursor, with no gap or repeat across restarts. 0 is the start, and `None` is now."""
        if after is None:
            # At once, and not when the caller first iterates, or what happens in between would be missed.
            with ExitStack() as stack:
                after = int(self._open_events(stack, "follow=false").headers["Cellgate-Cursor"])
        return self._events_after(after, follow)

    def _events_after(self, cursor: int, follow: bool) -> Iterator[Event]:
        while True:
            with ExitStack() as stack:
                stream = self._open_events(stack, f"after={cursor}&follow={json.dumps(follow)}")
                try:
                    for event in _read_events(stream):
                        cursor = event.cursor
                        yield event
                    if not follow:
                        return
                except BROKEN:
                    pass
            time.sleep(FIRST_PAUSE)

    def _open_events(self, stack: ExitStack, query: str) -> HTTPResponse:
        return self._transport.persist(lambda: stack.enter_context(self._transport.stream(f"/v1/events?{query}")))

    def _answer(self, question: str, answer: str, always: bool, seconds: int | None) -> None:
        reply = {"always": always, "seconds": seconds}
        self._transport.call("POST", _path("questions", question, answer), reply, repeatable=False)


def _path(*segments: str) -> str:
    return "/v1/" + "/".join(quote(segment, safe="") for segment in segments)


def _read_events(stream: HTTPResponse) -> Iterator[Event]:
    """Raises if the stream breaks off, which `readline` would take for its end."""
    rest = b""
    while chunk := stream.read1(1 << 16):
        *whole, rest = (rest + chunk).split(b"\n\n")
        for text in whole:
            fields = dict(line.split(b": ", 1) for line in text.split(b"\n") if not line.startswith(b":"))
            if b"data" in fields:
                yield Event(int(fields[b"id"]), json.loads(fields[b"data"]))
    if rest:
        raise IncompleteRead(rest)
