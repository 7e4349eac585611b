"""Limits on connections: how many there are, and how long each may keep the server waiting."""

import asyncio
import os
import sys
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_SECONDS = 30  # for a request's headers to arrive
UNREAD_SECONDS = 60  # for the client to read on, once the socket's buffers are full
ACCEPT_BATCH = 8  # connections that asyncio accepts in one turn of its loop
SPARE_CONNECTIONS = 32  # that requests for the model cannot take, so that /health and refusals get through
# A connection is accepted up to four turns before the one that it replaces is closed. Triton opens files too.
_SPARE_FILES = 4 * ACCEPT_BATCH + 16


def connection_limit(wanted: int) -> int:
    """How many of `wanted` connections there are file descriptors for, after raising the soft limit."""
    if sys.platform == "win32":
        return wanted
    import resource

    reserved = len(os.listdir("/dev/fd")) + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = wanted + reserved if hard == resource.RLIM_INFINITY else min(wanted + reserved, hard)
    if 0 <= soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return max(files - reserved, SPARE_CONNECTIONS + 1)


class Connection(H11Protocol):
    """uvicorn's connection, with deadlines. Its h11 parser also limits the size of the headers.

    A connection is *waiting* while it is the client's turn: to send headers or a body, or to read. When there
    are more than `limit` connections, the one that has waited longest is closed.
    """

    def __init__(self, limit: int, waiting: dict["Connection", None], **options: Any) -> None:
        super().__init__(**options)
        self._limit, self._waiting = limit, waiting  # all connections share `waiting`, an ordered set
        self._wait: str | None = None  # "headers", "body" or "reading"
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._update()
        if len(self.connections) > self._limit:
            next(iter(self._waiting)).drop()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._update()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._update()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._update()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._update()

    def _update(self) -> None:
        """Start the wait that uvicorn's state calls for. A body's deadline is in exchange.py."""
        before, self._wait = self._wait, self._what_it_waits_for()
        if self._wait == before != "body":  # only a body's bytes count as progress
            return
        self._waiting.pop(self, None)
        if self._timer:
            self._timer.cancel()
        if self._wait:
            self._waiting[self] = None
        if self._wait in ("headers", "reading"):
            seconds = HEADER_SECONDS if self._wait == "headers" else UNREAD_SECONDS
            self._timer = self.loop.call_later(seconds, self.drop)

    def _what_it_waits_for(self) -> str | None:
        if self not in self.connections:
            return None
        if self.flow.write_paused:
            return "reading"
        if not self.cycle or self.cycle.response_complete:
            return "headers"
        return "body" if self.cycle.more_body else None

    def drop(self) -> None:
        self.transport.abort()
        self.connections.discard(self)  # at once, or the next arrival would close another one in its place
        self._update()
