"""The HTTP routes, who may call them, and how a refusal looks. serving/apis says what the bodies mean."""

import hmac
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from nanovllm.client.client import Client
from nanovllm.serving.apis.api import Api
from nanovllm.serving.apis.bodies import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES, Json, parse_object, to_json
from nanovllm.serving.apis.completion import Completion
from nanovllm.serving.http.capacity import Capacity
from nanovllm.serving.http.exchange import Exchange
from nanovllm.serving.http.lanes import Lanes, check_cancelled
from nanovllm.serving.http.metrics import Metrics
from nanovllm.serving.http.replies import Replier, encode_in_pieces

Handler = Callable[[Request], Awaitable[Response]]

_WITHOUT_KEY = "/health", "/metrics"


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    model_name: str
    api_key: str | None
    max_queue: int
    allowed_origins: Sequence[str] = ()


class Service:
    def __init__(self, client: Client, settings: Settings, max_requests: int) -> None:
        self._client, self._settings = client, settings
        self._api = Api(client, settings.model_name, check_cancelled)
        self._metrics, self._lanes = Metrics(client), Lanes()
        max_body = MAX_IMAGE_BODY_BYTES if client.limits.max_image_tokens else MAX_BODY_BYTES
        self._capacity = Capacity(settings.max_queue, max_requests, max_body, self._lanes.return_memory_soon)
        self._replier = Replier(client, self._lanes, self._metrics)
        self._start_time = int(time.time())
        self._routes: dict[str, tuple[str, Handler]] = {
            **{url: ("POST", partial(self._post, url)) for url in (*Api.GENERATING, *Api.CONVERTING)},
            "/v1/models": ("GET", self._models),
            "/v1/models/{name:path}": ("GET", self._models),
            "/health": ("GET", self._health),
            "/metrics": ("GET", self._show_metrics),
        }

    def app(self) -> ASGIApp:
        app = Starlette(exception_handlers=dict.fromkeys([HTTPException, Exception], self._refuse))
        for url, (method, handler) in self._routes.items():
            app.add_route(url, partial(self._guarded, handler, url not in _WITHOUT_KEY), [method])
        if not (origins := self._settings.allowed_origins):
            return app
        # Around the whole app, so that a browser can read a 500 too.
        return CORSMiddleware(app, origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After"])

    async def _guarded(self, handler: Handler, needs_key: bool, http: Request) -> Response:
        # CORS only keeps a page from reading the reply: a browser sends a text/plain POST without asking.
        origin, allowed = http.headers.get("origin"), self._settings.allowed_origins
        if origin is not None and origin not in allowed and "*" not in allowed:
            raise HTTPException(403, f"the origin {origin[:200]!r} is not among --allowed-origins")
        if needs_key and (key := self._settings.api_key):
            scheme, _, token = http.headers.get("authorization", "").partition(" ")
            given = token if scheme.lower() == "bearer" else "", http.headers.get("x-api-key", "")
            if not any(hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in given):
                message = "send the server's API key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return await handler(http)

    async def _health(self, http: Request) -> Response:
        if failure := self._replier.failure:
            return _json({"status": "error", **Api.error_body("/health", 503, failure)}, 503)
        return _json({"status": "ok", "model": self._settings.model_name, **self._client.peek_stats()})

    async def _show_metrics(self, http: Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _models(self, http: Request) -> Response:
        self._check_model(name := http.path_params.get("name"))
        card = {
            "id": self._settings.model_name,
            "object": "model",
            "created": self._start_time,
            "owned_by": "nanovllm",
            "max_model_len": self._client.limits.max_model_len,
        }
        return _json(card if name else {"object": "list", "data": [card]})

    async def _post(self, url: str, http: Request) -> Response:
        return Exchange(http, self._capacity, partial(self._answer, url))

    async def _answer(self, url: str, exchange: Exchange, raw: bytearray) -> None:
        try:
            result = await self._lanes.run(len(raw), partial(self._read, url, raw))
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        if isinstance(result, bytes):
            return await exchange.reply(result)
        await self._replier.answer(result, exchange)

    def _read(self, url: str, raw: bytearray) -> Completion | bytes:
        """What the engine is to run, or the whole reply if that needs only the tokenizer."""
        body = parse_object(raw.decode("utf-8-sig"))
        self._check_model(body.get("model"))
        if url in Api.CONVERTING:
            return encode_in_pieces(self._api.convert(url, body))
        return self._api.prepare(url, body)

    def _check_model(self, name: object) -> None:
        if name not in (None, "", self._settings.model_name):
            raise HTTPException(404, f"the model is {self._settings.model_name!r}, not {str(name)[:200]!r}")

    async def _refuse(self, http: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):  # uvicorn logs it
            error = HTTPException(500, f"the server failed: {type(error).__name__}")
        status, message, path = error.status_code, error.detail, http.scope["path"]
        if status == 405 and "access-control-request-method" in http.headers:
            message = "for requests from a browser, start the server with --allowed-origins"
        elif status == 405 or "endpoint" not in http.scope:  # the router's own refusals
            routes = [f"{method} {url}" for url, (method, _) in self._routes.items() if "{" not in url]
            message = f"there is no route {http.method} {path[:200]}. The routes are {', '.join(routes)}"
        self._metrics.refused.labels(status).inc()
        return _json(Api.error_body(path, status, message), status, error.headers)


def _json(value: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")
