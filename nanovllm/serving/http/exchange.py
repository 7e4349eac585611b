"""One POST request, from the first byte of its body to the last of its reply."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nanovllm.serving.http.capacity import Capacity, Ticket

BODY_SECONDS = 60  # for a body to arrive
_PIECE_BYTES = 1 << 16  # of a reply, sent at once: a client that reads slowly then shows its progress
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]


class Exchange(Response):
    """Receives the body and calls `answer`, which is cancelled when the client leaves or the server stops."""

    def __init__(
        self,
        http: Request,
        answer: Callable[["Exchange", bytearray], Awaitable[None]],
        capacity: Capacity,
        open_exchanges: set["Exchange"],
    ) -> None:
        self.arrival, self.ticket = time.perf_counter(), Ticket(capacity)
        self._http, self._answer, self._open = http, answer, open_exchanges
        self._is_stopped = self._is_replying = False
        self._error_event: Callable[[int, str], bytes] | None = None  # once a stream has begun

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, self._task = send, asyncio.ensure_future(self._run(receive))
        self._open.add(self)
        try:
            await self._task
        except asyncio.CancelledError:
            if self._is_stopped:
                message = "the server is shutting down"
                if not self._error_event:
                    raise HTTPException(503, message) from None
                await send({"type": "http.response.body", "body": self._error_event(503, message)})
        finally:
            self._open.remove(self)
            self.ticket.close()
            del self._task  # its exception refers to this object, and that cycle would delay freeing the body

    def stop(self) -> None:
        if not self._is_replying:
            self._is_stopped = True
            self._task.cancel()

    async def reply(self, body: bytes) -> None:
        self._is_replying = True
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

    async def _run(self, receive: Receive) -> None:
        try:
            raw = await asyncio.wait_for(self._receive_body(), BODY_SECONDS)
        except (asyncio.TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
        self.ticket.hold_choices(1)
        task, gone = self._task, asyncio.ensure_future(receive())  # all that can follow is the end
        gone.add_done_callback(lambda _: task.cancel())
        try:
            await self._answer(self, raw)
        finally:
            gone.cancel()

    async def _receive_body(self) -> bytearray:
        raw = bytearray()
        self.ticket.expect_body(int(self._http.headers.get("content-length", 0)))
        async for part in self._http.stream():
            self.ticket.expect_body(len(raw) + len(part))
            self.ticket.hold_bytes(len(part))
            raw.extend(part)
        return raw
