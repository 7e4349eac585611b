"""What /metrics shows."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from nanovllm.client.client import Client
from nanovllm.client.updates import Update

_GAUGES = {
    "running": "Requests in the running batch",
    "waiting": "Requests that wait for a place in it",
    "total_blocks": "Blocks of the KV cache",
    "free_blocks": "Blocks that no request holds",
}
_COUNTERS = {
    "prompt_tokens": "Tokens of admitted prompts",
    "cached_prompt_tokens": "Prompt tokens that came from the prefix cache",
    "generated_tokens": "Tokens generated",
    "preemptions": "Times that a running request had to give up its blocks",
    "drafted_tokens": "Tokens that speculative decoding drafted and verified",
    "accepted_tokens": "Drafted tokens that were kept",
}
_SECONDS = [0.001 * 2**power for power in range(20)]


class Metrics(Collector):
    def __init__(self, client: Client) -> None:
        self._client = client
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        self.refused = Counter("nanovllm_refused", "HTTP requests refused", ["status"], registry=registry)
        self._ended = Counter("nanovllm_requests", "Requests ended", ["finish_reason"], registry=registry)
        # A series that first appears at 1 shows no increase, so an alert would miss the first error.
        for status in 400, 401, 403, 404, 405, 408, 413, 429, 500, 503:
            self.refused.labels(status)
        for reason in "stop", "length", "tool_calls", "error", "cancelled":
            self._ended.labels(reason)
        self._first, self._each, self._last = (
            Histogram(f"nanovllm_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)
            for name, meaning in (
                ("time_to_first_token", "From a request's arrival to its first token"),
                ("time_per_token", "A request's mean time between tokens"),
                ("request_duration", "From a request's arrival to its last token"),
            )
        )

    def collect(self) -> Iterator[Metric]:
        stats = self._client.peek_stats()
        for family, meanings in (GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS):
            for name, meaning in meanings.items():
                yield family(f"nanovllm_{name}", meaning, value=stats[name])

    def observe(self, latest: Update, num_tokens: int, arrival: float) -> None:
        self._ended.labels(latest.finish_reason or "cancelled").inc()
        first, last = latest.first_token_time, latest.finish_time
        if first:
            self._first.observe(first - arrival)
        if last:
            self._last.observe(last - arrival)
        if first and last and (steps := num_tokens - 1):
            self._each.observe((last - first) / steps)
