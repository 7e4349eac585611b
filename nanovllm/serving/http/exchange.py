"""One POST request, from the first byte of its body to the last of its reply."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nanovllm.serving.http.capacity import Capacity, Ticket

BODY_SECONDS = 60  # for a body to arrive
_PIECE_BYTES = 1 << 16  # of a reply, sent at once: a client that reads slowly then shows its progress
_SHUTTING_DOWN = "the server is shutting down"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]


class Exchange(Response):
    """Receives the body and calls `answer`, which is cancelled when the client leaves or the server stops."""

    def __init__(
        self, http: Request, capacity: Capacity, answer: Callable[["Exchange", bytearray], Awaitable[None]]
    ) -> None:
        self.arrival, self.ticket = time.perf_counter(), Ticket(capacity)
        self._http, self._answer = http, answer
        self._has_left = self._has_begun = False
        self._error_event: Callable[[int, str], bytes] | None = None  # once a stream has begun

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            await self._run()
        except asyncio.CancelledError:  # once the client has left, uvicorn drops whatever is sent
            if self._error_event:
                await send({"type": "http.response.body", "body": self._error_event(503, _SHUTTING_DOWN)})
            elif not (self._has_left or self._has_begun):
                raise HTTPException(503, _SHUTTING_DOWN) from None
        finally:
            self.ticket.close()

    async def reply(self, body: bytes) -> None:
        self._has_begun = True
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self.write(body, more=False)

    async def start_stream(self, error_event: Callable[[int, str], bytes]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._error_event = error_event

    async def write(self, data: bytes, more: bool) -> None:
        with self.ticket.holding(len(data)):
            for start in range(0, len(data), _PIECE_BYTES):
                end = start + _PIECE_BYTES
                piece = {"body": data[start:end], "more_body": more or end < len(data)}
                await self._send({"type": "http.response.body", **piece})

    async def _run(self) -> None:
        try:
            raw = await asyncio.wait_for(self._receive_body(), BODY_SECONDS)
        except (asyncio.TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
        self.ticket.hold_choices(1)
        watcher = asyncio.create_task(self._cancel_when_gone(asyncio.current_task()))
        try:
            await self._answer(self, raw)
        finally:
            watcher.cancel()

    async def _cancel_when_gone(self, task: Any) -> None:
        await self._http.receive()  # all that can follow the body is the end of the connection
        self._has_left = True
        task.cancel()

    async def _receive_body(self) -> bytearray:
        raw = bytearray()
        self.ticket.expect_body(int(self._http.headers.get("content-length", 0)))
        async for part in self._http.stream():
            self.ticket.expect_body(len(raw) + len(part))
            self.ticket.hold_bytes(len(part))
            raw.extend(part)
        return raw
