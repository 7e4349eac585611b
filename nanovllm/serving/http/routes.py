"""The HTTP routes: what each refuses, and how a reply or a stream is sent."""

import hmac
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from nanovllm.client.client import EngineClient
from nanovllm.serving.apis.api import Api
from nanovllm.serving.apis.bodies import Json, parse_object, to_json
from nanovllm.serving.apis.completion import Completion, openai_error
from nanovllm.serving.http import replies
from nanovllm.serving.http.admission import Admission
from nanovllm.serving.http.engine_thread import EngineThread, Run
from nanovllm.serving.http.exchange import Exchange
from nanovllm.serving.http.lanes import SMALL_BYTES, Lanes
from nanovllm.serving.http.metrics import Metrics

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    model_name: str
    api_key: str | None
    max_queue: int
    allowed_origins: Sequence[str] = ()


class Service:
    # These exist while the app runs.
    thread: EngineThread
    lanes: Lanes
    _admission: Admission

    def __init__(self, client: EngineClient, settings: Settings, max_requests: int) -> None:
        self.exchanges: set[Exchange] = set()
        self._client, self._settings, self._max_requests = client, settings, max_requests
        self._api, self._metrics = Api(client, settings.model_name), Metrics(client)
        self._card = {
            "id": settings.model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "nanovllm",
            "max_model_len": client.limits.max_model_len,
        }

    def app(self) -> ASGIApp:
        app = Starlette(lifespan=self._lifespan)
        app.add_route("/health", self._health)
        app.add_route("/metrics", self._show_metrics)
        app.add_route("/v1/models", self._models)
        app.add_route("/v1/models/{name:path}", self._models)
        for url in Api.GENERATING:
            app.add_route(url, partial(self._post, partial(self._generate, url)), ["POST"])
        for url in Api.CONVERTING:
            convert = partial(self._api.convert, url)
            app.add_route(url, partial(self._post, partial(self._convert, convert)), ["POST"])
        for kind in HTTPException, Exception:
            app.add_exception_handler(kind, self._refuse)
        if not (origins := self._settings.allowed_origins):
            return app
        # Around the whole app, so that a browser can read a 500 too.
        return CORSMiddleware(app, origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After"])

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        self.thread, self.lanes = EngineThread(self._client), Lanes()
        max_queue = self._settings.max_queue
        self._admission = Admission(max_queue, self._max_requests, self.lanes.return_memory_soon)
        yield

    async def _health(self, http: Request) -> Response:
        if failure := self.thread.failure:
            return _json({"status": "error", **openai_error(503, failure)}, 503)
        return _json({"status": "ok", "model": self._settings.model_name, **self._client.peek_stats()})

    async def _show_metrics(self, http: Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _models(self, http: Request) -> Response:
        self._check_key(http)
        self._check_model(name := http.path_params.get("name"))
        return _json(self._card if name else {"object": "list", "data": [self._card]})

    async def _post(
        self, answer: Callable[[Exchange, bytearray], Awaitable[None]], http: Request
    ) -> Response:
        self._check_key(http)
        return Exchange(http, answer, self._admission, self.exchanges)

    async def _parse(self, raw: bytearray, use: Callable[[Json], T]) -> T:
        """Parse the body and call `use` with it, in a lane."""

        def work() -> T:
            body = parse_object(raw.decode("utf-8-sig"))
            self._check_model(body.get("model"))
            return use(body)

        try:
            return await self.lanes.run(len(raw), work)
        except ValueError as error:
            raise HTTPException(400, str(error)) from None

    async def _convert(self, convert: Callable[[Json], Json], exchange: Exchange, raw: bytearray) -> None:
        encode = partial(replies.encode_in_pieces, check_cancelled=self.lanes.check_cancelled)
        await exchange.reply(await self._parse(raw, lambda body: encode(convert(body))))

    async def _generate(self, url: str, exchange: Exchange, raw: bytearray) -> None:
        prepare = partial(self._api.prepare, url, check_cancelled=self.lanes.check_cancelled)
        completion = await self._parse(raw, prepare)
        self._admission.hold_choices(exchange.ticket, len(completion.specs))
        self._admission.expect_bytes(exchange.ticket, replies.expected_bytes(completion))
        try:
            with self.thread.running(completion) as run:
                if completion.body.stream:
                    return await self._stream(completion, run, exchange)
                while not completion.has_ended:
                    await run.wait()
        finally:
            for choice in completion.choices:
                self._metrics.observe(choice, exchange.arrival)
        if completion.error:
            raise HTTPException(500, completion.error)
        await exchange.reply(await self._encode(replies.whole, completion, run, exchange))

    async def _stream(self, completion: Completion, run: Run, exchange: Exchange) -> None:
        await exchange.start_stream()
        more = True
        while more:
            await run.wait()
            data, more = await self._encode(replies.events, completion, run, exchange)
            await exchange.write(data, more)

    async def _encode(
        self,
        write: Callable[[Completion, replies.Encoder], T],
        completion: Completion,
        run: Run,
        exchange: Exchange,
    ) -> T:
        """Write what is new. A little is written at once, which costs less than a change of threads."""
        if (size := run.new_bytes()) <= SMALL_BYTES:
            return write(completion, replies.encode)
        encode = partial(replies.encode_in_pieces, check_cancelled=self.lanes.check_cancelled)
        self._admission.hold_bytes(exchange.ticket, size)
        written = await self.lanes.run(size, partial(write, completion, encode))
        self._admission.hold_bytes(exchange.ticket, -size)
        return written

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

    async def _refuse(self, http: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):  # uvicorn logs it
            error = HTTPException(500, f"the server failed: {type(error).__name__}")
        message = error.detail
        if error.status_code == 405 and "access-control-request-method" in http.headers:
            message = "for requests from a browser, start the server with --allowed-origins"
        self._metrics.refused.labels(error.status_code).inc()
        return _json(openai_error(error.status_code, message), error.status_code, error.headers)


def _json(value: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")
