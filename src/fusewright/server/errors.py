"""Errors, in the words and the bodies of each protocol."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException as RoutingError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class APIError(HTTPException):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:  # fmt: skip
        super().__init__(status, message, headers)
        self.param, self.code = param, code

    def openai_body(self) -> dict[str, Any]:
        kind = self._type("server_error")
        return {"error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        # Anthropic's clients know by these words that they should compact the conversation.
        prefix = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": self._type("api_error"), "message": prefix + self.detail}}

    def response(self, request: Request) -> JSONResponse:
        is_anthropic = "/v1/messages" in request.scope["path"] or "anthropic-version" in request.headers
        body = self.anthropic_body() if is_anthropic else self.openai_body()
        return JSONResponse(body, self.status_code, self.headers)

    def _type(self, our_fault: str) -> str:
        default = our_fault if self.status_code >= 500 else "invalid_request_error"
        return _ERROR_TYPES.get(self.status_code, default)


def invalid(param: str, problem: str) -> APIError:
    return APIError(400, f"{param}: {problem}", param=param)


async def _on_http_error(request: Request, error: RoutingError) -> JSONResponse:
    if not isinstance(error, APIError):
        error = APIError(error.status_code, error.detail, headers=error.headers)
    return error.response(request)


async def _on_invalid_body(request: Request, error: RequestValidationError) -> JSONResponse:
    """A union gives an error for each of its members. The one that got furthest is the one that was meant."""
    paths = [(_path(error.body, problem), problem["msg"]) for problem in error.errors()]
    path, message = max(paths, key=lambda entry: len(entry[0]))
    return invalid(".".join(map(str, path)) or "body", f"{message:.500}").response(request)


def _path(value: Any, problem: Mapping[str, Any]) -> Sequence[str | int]:
    """Pydantic's location, less the names of union members that it puts among the keys."""
    path = []
    for key in problem["loc"][1:]:
        if key in (
            value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        ):
            path.append(key)
            value = value[key]
    return [*path, *problem["loc"][1:][-1:]] if problem["type"] == "missing" else path


EXCEPTION_HANDLERS: dict[Any, Any] = {RoutingError: _on_http_error, RequestValidationError: _on_invalid_body}
