"""One POST request, from the first byte of its body to the last of its reply."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nanovllm.serving.apis.bodies import MAX_BODY_BYTES
from nanovllm.serving.apis.completion import openai_error
from nanovllm.serving.http.admission import Admission, Ticket
from nanovllm.serving.http.replies import DONE, event

BODY_SECONDS = 60  # for a body to arrive
_PIECE_BYTES = 1 << 16  # of a reply, sent at once: a client that reads slowly then shows its progress
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]


class Exchange(Response):
    """Receives the body and calls `answer`, which is cancelled when the client leaves or the server stops."""

    ticket: Ticket  # while it runs

    def __init__(
        self,
        http: Request,
        answer: Callable[["Exchange", bytearray], Awaitable[None]],
        admission: Admission,
        open_exchanges: set["Exchange"],
    ) -> None:
        self.arrival = time.perf_counter()
        self._http, self._answer, self._admission, self._open = http, answer, admission, open_exchanges
        self._is_stopped = self._is_streaming = self._is_replying = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, self._task = send, asyncio.ensure_future(self._run(receive))
        self._open.add(self)
        try:
            await self._task
        except asyncio.CancelledError:
            if self._is_stopped:
                await self._fail(HTTPException(503, "the server is shutting down"))
        except HTTPException as error:
            await self._fail(error)
        finally:
            self._open.remove(self)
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

    async def start_stream(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._is_streaming = True

    async def write(self, data: bytes, more: bool) -> None:
        self._admission.hold_bytes(self.ticket, len(data))
        for start in range(0, len(data), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            more_body = more or end < len(data)
            await self._send({"type": "http.response.body", "body": data[start:end], "more_body": more_body})
        self._admission.hold_bytes(self.ticket, -len(data))

    async def _fail(self, error: HTTPException) -> None:
        if not self._is_streaming:
            raise error
        last = event(openai_error(error.status_code, error.detail)) + DONE
        await self._send({"type": "http.response.body", "body": last})

    async def _run(self, receive: Receive) -> None:
        with self._admission.ticket() as self.ticket:
            raw = await self._receive_body()
            self._admission.hold_choices(self.ticket, 1)
            task, gone = self._task, asyncio.ensure_future(receive())  # all that can follow is the end
            gone.add_done_callback(lambda _: task.cancel())
            try:
                await self._answer(self, raw)
            finally:
                gone.cancel()

    async def _receive_body(self) -> bytearray:
        raw = bytearray()

        def check(size: int) -> None:
            if size > MAX_BODY_BYTES:
                raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
            self._admission.expect_bytes(self.ticket, size)

        async def read() -> None:
            async for part in self._http.stream():
                check(len(raw) + len(part))
                self._admission.hold_bytes(self.ticket, len(part))
                raw.extend(part)

        check(int(self._http.headers.get("content-length", 0)))
        try:
            await asyncio.wait_for(read(), BODY_SECONDS)
        except (asyncio.TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
        return raw
