"""Sends streamed requests to an OpenAI server, and times what comes back."""

import asyncio
import json
import math
import random
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp
import numpy as np

from nanovllm.serving.apis.bodies import Json

MAX_EVENT_BYTES = 16 << 20


@dataclass(frozen=True)
class Target:
    base_url: str  # the URL without /chat/completions
    api_key: str | None = None
    timeout: float = 600  # seconds, for one request

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            read_bufsize=MAX_EVENT_BYTES // 2,  # aiohttp refuses a line of twice this size
            timeout=aiohttp.ClientTimeout(total=self.timeout),
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else None,
        )

    async def first_model(self) -> Json:
        try:
            async with self.session() as session, session.get(f"{self.base_url}/models") as response:
                await _check_status(response)
                card = (await response.json(content_type=None))["data"][0]
                return {"id": card["id"], "owned_by": card.get("owned_by")}
        except _FAILURES as error:
            raise OSError(f"cannot list the models at {self.base_url}: {_describe(error)}") from None


# The exceptions that a server can cause by being down, being slow or sending a malformed reply.
_FAILURES = (
    aiohttp.ClientError, asyncio.TimeoutError, OSError, ValueError, LookupError, TypeError, AttributeError,
    RecursionError, aiohttp.http.HttpProcessingError,
)  # fmt: skip


async def run_load(
    target: Target, bodies: list[Json], concurrency: int, rate: float = math.inf
) -> list[Json]:
    """A result for each body. With a `rate`, in requests per second, arrivals are a Poisson process."""
    slots, rng = asyncio.Semaphore(concurrency), random.Random(0)
    arrivals = np.cumsum([0] + [rng.expovariate(1) / rate for _ in bodies[1:]]).tolist()

    async def client(body: Json, arrival: float) -> Json:
        await asyncio.sleep(arrival)
        async with slots:
            return await _request(session, target, body, origin)

    async with target.session() as session:
        origin = time.perf_counter()
        return await asyncio.gather(*map(client, bodies, arrivals))


def summarize(results: list[Json]) -> Json:
    """Throughput counts only successful requests, divided by the duration of the whole run."""
    succeeded = [result for result in results if result["error"] is None]
    seconds = max(result["start_s"] + result["latency_s"] for result in results)
    summary: Json = {"requests": len(results), "failures": len(results) - len(succeeded), "seconds": seconds}
    for name in "prompt_tokens", "cached_tokens", "output_tokens":
        summary[name] = sum(result[name] or 0 for result in succeeded)
    summary["requests_per_s"] = len(succeeded) / seconds
    summary["output_tokens_per_s"] = summary["output_tokens"] / seconds
    for name in "ttft_s", "time_per_token_s", "latency_s":
        summary[name] = None
        if values := [result[name] for result in succeeded if result[name] is not None]:
            figures = [float(np.mean(values)), *np.percentile(values, [50, 90, 99]).tolist()]
            summary[name] = dict(zip(("mean", "p50", "p90", "p99"), figures))
    return summary


async def _request(session: aiohttp.ClientSession, target: Target, body: Json, origin: float) -> Json:
    url = target.base_url + ("/chat/completions" if "messages" in body else "/completions")
    body = {**body, "stream": True, "stream_options": {"include_usage": True}}
    pieces: list[str] = []
    usage: Json = {}
    first = last = reason = error = cached = None
    start = time.perf_counter()
    try:
        async with session.post(url, json=body, allow_redirects=False) as response:
            await _check_status(response)
            async for event in _events(response):
                if event.get("error"):
                    raise ValueError(f"error event: {json.dumps(event['error'])[:500]}")
                usage = {**(event.get("usage") or usage)}
                for choice in event.get("choices") or ():
                    delta = choice.get("delta") or {}
                    reason = choice.get("finish_reason") or reason
                    reasoning_text = delta.get("reasoning_content") or delta.get("reasoning")
                    if text := choice.get("text") or delta.get("content") or reasoning_text:
                        pieces.append(str(text))
                        last = time.perf_counter()
                        first = first or last
        if reason is None:
            raise ValueError("the stream ended without a finish_reason")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    except _FAILURES as failure:
        error = _describe(failure)
    counted = _count(usage.get("completion_tokens"))
    tokens = len(pieces) if counted is None else counted
    return {
        "prompt": body.get("messages", body.get("prompt")),
        "response": "".join(pieces),
        "finish_reason": reason and str(reason),
        "error": error,
        "prompt_tokens": _count(usage.get("prompt_tokens")),
        "cached_tokens": _count(cached),
        "output_tokens": tokens,
        "output_tokens_estimated": counted is None,
        "chunks": len(pieces),
        "start_s": start - origin,
        "ttft_s": first and first - start,
        "time_per_token_s": (last - first) / (tokens - 1) if first and last and tokens > 1 else None,
        "latency_s": time.perf_counter() - start,
    }


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[Json]:
    async for line in response.content:
        if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
            yield json.loads(data)


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        start = await response.content.read(500)
        raise ValueError(f"HTTP {response.status}: {start.decode(errors='replace')}")


def _count(value: object) -> int | None:
    return value if type(value) is int else None


def _describe(error: BaseException) -> str:
    return str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}".rstrip(": ")
