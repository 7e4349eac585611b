"""The HTTP routes: what each refuses, and how a reply or a stream is sent."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nanovllm.frontend.client import EngineClient
from nanovllm.serving.http.engine_thread import EngineThread
from nanovllm.serving.http.metrics import Metrics
from nanovllm.serving.openai.bodies import CHAT, COMPLETIONS, MAX_BODY_BYTES, Json, parse_object, to_json
from nanovllm.serving.openai.completion import Api, Completion

BODY_SECONDS = 60  # for a body to arrive

_ERROR_CODES = {401: "invalid_api_key", 404: "not_found", 413: "request_too_large", 429: "queue_full"}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    model_name: str
    api_key: str | None
    max_queue: int


class Service:
    thread: EngineThread  # while the app runs

    def __init__(self, client: EngineClient, settings: Settings) -> None:
        self._client, self._settings = client, settings
        self._api, self._metrics = Api(client, settings.model_name), Metrics(client)
        self._card = {
            "id": settings.model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "nanovllm",
            "max_model_len": client.limits.max_model_len,
        }

    def app(self) -> Starlette:
        app = Starlette(lifespan=self._lifespan)
        app.add_route("/health", self._health)
        app.add_route("/metrics", self._show_metrics)
        app.add_route("/v1/models", self._models)
        app.add_route("/v1/models/{name:path}", self._models)
        for url in CHAT, COMPLETIONS:
            app.add_route(url, partial(self._generate, url), ["POST"])
        for kind in HTTPException, Exception:
            app.add_exception_handler(kind, self._refuse)
        return app

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        self.thread = EngineThread(self._client)
        yield

    async def _health(self, http: Request) -> Response:
        if failure := self.thread.failure:
            return _json({"status": "error", **_error(503, failure)}, 503)
        return _json({"status": "ok", "model": self._settings.model_name, **self._client.peek_stats()})

    async def _show_metrics(self, http: Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _models(self, http: Request) -> Response:
        self._check_key(http)
        self._check_model(name := http.path_params.get("name"))
        return _json(self._card if name else {"object": "list", "data": [self._card]})

    async def _generate(self, url: str, http: Request) -> Response:
        arrival = time.perf_counter()
        self._check_key(http)
        raw = await _receive_body(http)
        self._check_room(1)
        try:
            completion = await asyncio.to_thread(self._prepare, url, raw)
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        return _WhileConnected(partial(self._answer, completion, arrival))

    def _prepare(self, url: str, raw: bytearray) -> Completion:
        body = parse_object(raw.decode("utf-8-sig"))
        self._check_model(body.get("model"))
        return self._api.prepare(url, body)

    async def _answer(
        self, completion: Completion, arrival: float, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._check_room(len(completion.specs))
        try:
            with self.thread.running(completion) as news:
                if completion.body.stream:
                    return await self._stream(completion, news, send)
                while not completion.has_ended:
                    await news.wait()
                    news.clear()
        finally:
            for choice in completion.choices:
                self._metrics.observe(choice, arrival)
        if completion.error:
            response = _json(_error(500, completion.error), 500)
        else:
            response = await asyncio.to_thread(lambda: _json(completion.reply()))
        await response(scope, receive, send)

    async def _stream(self, completion: Completion, news: asyncio.Event, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while True:
            await news.wait()
            news.clear()
            # Scores for a whole prompt would block the event loop.
            is_large = completion.body.echo or completion.body.prompt_logprobs is not None
            text, more = await asyncio.to_thread(_events, completion) if is_large else _events(completion)
            if text:
                await send({"type": "http.response.body", "body": text, "more_body": more})
            if not more:
                return

    def _check_key(self, http: Request) -> None:
        if key := self._settings.api_key:
            scheme, _, given = http.headers.get("authorization", "").partition(" ")
            if not (
                scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), key.encode())
            ):
                message = "send the server's API key as 'Authorization: Bearer KEY'"
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    def _check_model(self, name: object) -> None:
        if name not in (None, "", self._settings.model_name):
            raise HTTPException(404, f"the model is {self._settings.model_name!r}, not {str(name)[:200]!r}")

    def _check_room(self, count: int) -> None:
        if count > (most := self._settings.max_queue):
            raise HTTPException(400, f"{count} choices are more than the queue holds (--max-queue {most})")
        if self.thread.num_open + count > most:
            raise HTTPException(429, f"the queue is full (--max-queue {most})", {"Retry-After": "1"})

    async def _refuse(self, http: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):  # uvicorn logs it
            error = HTTPException(500, f"the server failed: {type(error).__name__}")
        self._metrics.refused.labels(error.status_code).inc()
        return _json(_error(error.status_code, error.detail), error.status_code, error.headers)


class _WhileConnected(Response):
    """Runs an ASGI callable, and cancels it as soon as the client leaves."""

    def __init__(self, answer: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = asyncio.ensure_future(self._answer(scope, receive, send))
        gone = asyncio.ensure_future(receive())  # the body has been read, so this is the connection's end
        try:
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        finally:
            answer.cancel()
            gone.cancel()


async def _receive_body(http: Request) -> bytearray:
    raw = bytearray()

    def check(size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")

    async def read() -> None:
        async for part in http.stream():
            raw.extend(part)
            check(len(raw))

    check(int(http.headers.get("content-length", 0)))
    try:
        await asyncio.wait_for(read(), BODY_SECONDS)
    except (asyncio.TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
    return raw


def _events(completion: Completion) -> tuple[bytes, bool]:
    """The stream's new events, and whether more will follow."""
    events = completion.chunks()
    ended = all(choice.is_closed for choice in completion.choices)
    if ended and completion.body.include_usage:
        events.append(completion.usage_chunk())
    if error := completion.error:
        events.append(_error(500, error))
    lines = [*map(to_json, events), *(["[DONE]"] if ended or error else [])]
    return "".join(f"data: {line}\n\n" for line in lines).encode(), not (ended or error)


def _error(status: int, message: str) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": _ERROR_CODES.get(status)}}


def _json(value: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")
