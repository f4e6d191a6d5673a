"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SECONDS = [factor * 10.0**power for power in range(-3, 3) for factor in (1, 2.5, 5)]
_TOKENS = [1.0, 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16]


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "Responses that were begun", "route", "status")
        self.choices = self._counter("choices", "Choices that have ended", "finish_reason")
        self.prompt_tokens = self._counter("prompt_tokens", "In the prompts of finished choices")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens that came from the prefix cache")
        self.generated_tokens = self._counter("generated_tokens", "Tokens that were generated for clients")
        self.tokens_per_step = self._histogram("tokens_per_step", "Of each finished choice", _TOKENS)
        self.open_choices = Gauge("fusewright_open_choices", "Running or waiting", registry=self.registry)
        self.first_token = self._histogram("time_to_first_token_seconds", "From a choice's admission")
        self.duration = self._histogram("choice_duration_seconds", "From its admission to its last token")

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"fusewright_{name}", description, labels, registry=self.registry)

    def _histogram(self, name: str, description: str, buckets: list[float] = _SECONDS) -> Histogram:
        return Histogram(f"fusewright_{name}", description, buckets=buckets, registry=self.registry)


class CountRequests:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._requests = app, metrics.requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":  # by route, as paths are the client's and unbounded
                self._requests.labels(getattr(scope.get("route"), "path", "none"), message["status"]).inc()
            await send(message)

        await self._app(scope, receive, counting)
