"""Who may call, and what a body may hold. Both are checked before any work is done for a request."""

import asyncio
import hmac
import re
from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import urlsplit

import pydantic_core
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from fusewright.server import limits
from fusewright.server.errors import APIError
from fusewright.server.settings import Settings

# Names that no web site can own: addresses, localhost, and the reserved domain of Docker's host.
_LOCAL_HOST = re.compile(r"([\d.]*|\[.*\]|(.+\.)?localhost|.+\.internal)(:\d+)?", re.IGNORECASE)


class AccessControl:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._allowed_hosts = {urlsplit(origin).netloc for origin in settings.allowed_origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (error := self._refusal(request := Request(scope))):
            app = error.response(request)
        await app(scope, receive, send)

    def _refusal(self, request: Request) -> APIError | None:
        settings, headers = self._settings, request.headers
        if request.scope["path"].removeprefix(request.scope.get("root_path", "")) == "/health":
            return None
        if "origin" in headers and not {headers["origin"], "*"} & {*settings.allowed_origins}:
            return APIError(403, "web pages of this origin may not use the server; see --allow-origin")
        if settings.api_key is not None:
            offered = headers.get("authorization", "").partition(" ")[2], headers.get("x-api-key", "")
            if not any(hmac.compare_digest(key.encode(), settings.api_key.encode()) for key in offered):
                message, challenge = "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"}
                return APIError(401, message, code="invalid_api_key", headers=challenge)
        elif settings.is_loopback and "*" not in settings.allowed_origins:
            # A page whose own name has been pointed at loopback (DNS rebinding) sends no origin with a GET.
            if not _LOCAL_HOST.fullmatch(host := headers.get("host", "")) and host not in self._allowed_hosts:
                return APIError(403, "the Host header does not name this machine; behind a proxy, set a key")
        return None


class LimitedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def limited(request: Request) -> Response:
            return await handler(_LimitedRequest(request.scope, request.receive))

        return limited


class _LimitedRequest(Request):
    async def body(self) -> bytes:
        if self.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise APIError(415, "the body must be JSON, with the header Content-Type: application/json")
        _check_size(int(self.headers.get("content-length", 0)))
        body, chunks = bytearray(), self.stream()
        try:
            while True:
                async with asyncio.timeout(limits.STALL_SECONDS):
                    body += await anext(chunks)
                _check_size(len(body))
        except TimeoutError:
            raise APIError(
                408, "the rest of the body did not arrive", headers={"Connection": "close"}
            ) from None
        except StopAsyncIteration:
            self._body = bytes(body)
            return self._body

    async def json(self) -> Any:
        try:  # unlike the standard parser, it refuses NaN and lone surrogates, and bounds its own recursion
            value = pydantic_core.from_json(self._body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
        except ValueError as error:
            if "recursion" in str(error):
                raise _too_deep() from None
            raise APIError(400, f"the body is not valid JSON: {error}") from None
        _check_structure(value)
        return value


def _check_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        raise APIError(413, f"the body is larger than the limit of {limits.MAX_BODY_BYTES:,} bytes")


def _check_structure(value: Any) -> None:
    level, count = [value], 0
    for _ in range(limits.MAX_DEPTH + 1):
        nested = [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]
        if not nested:
            return
        if (count := count + sum(map(len, nested))) > limits.MAX_VALUES:
            raise APIError(413, f"the body has more than the limit of {limits.MAX_VALUES:,} JSON values")
        level = [item for items in nested for item in items]
    raise _too_deep()


def _too_deep() -> APIError:
    return APIError(400, f"the body is nested deeper than the limit of {limits.MAX_DEPTH}")
