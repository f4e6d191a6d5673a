"""The routes."""

import time
from datetime import UTC, datetime
from typing import Any

import prometheus_client
from fastapi import FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse

import fusewright
from fusewright.llm import LLM
from fusewright.server.answer import Answer
from fusewright.server.errors import EXCEPTION_HANDLERS, APIError
from fusewright.server.guards import AccessControl, LimitedRoute
from fusewright.server.metrics import CountRequests
from fusewright.server.protocols import chat, completions, messages, responses
from fusewright.server.protocols.fields import Body
from fusewright.server.protocols.response_writer import ResponseWriter
from fusewright.server.request import JSON, Writer
from fusewright.server.service import Service
from fusewright.server.settings import Settings

_ERRORS: dict[int | str, JSON] = {
    status: {"description": "The protocol's error object", "content": {"application/json": {}}}
    for status in ("4XX", "5XX")
}
_MAY_STREAM: dict[int | str, JSON] = {200: {"content": {"text/event-stream": {}}}}


def create_app(llm: LLM, settings: Settings) -> FastAPI:
    """Return an ASGI application that serves `llm` with OpenAI's and Anthropic's protocols.

    Load `llm` with `continuous_batching`, or requests will take turns.
    """
    service = Service(llm, settings)
    app = FastAPI(
        title="Fusewright",
        version=fusewright.__version__,
        docs_url=None,  # these pages load scripts from other hosts
        redoc_url=None,
        exception_handlers=EXCEPTION_HANDLERS,
        responses=_ERRORS,
    )
    app.state.service, app.router.route_class = service, LimitedRoute
    _add_generation_routes(app, service)
    _add_status_routes(app, service)
    app.add_middleware(AccessControl, settings)
    if origins := settings.allowed_origins:  # outside the former, as a preflight request has no key
        app.add_middleware(CORSMiddleware, origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    app.add_middleware(CountRequests, service.metrics)
    return app


def _add_generation_routes(app: FastAPI, service: Service) -> None:
    def answer(body: Body, writer_type: type[Writer]) -> Response:
        service.check_model(body.model)
        writer = writer_type(body, service.llm, service.settings.model_name)
        return Answer(service, body.to_request(), writer, stream=bool(body.stream))

    @app.post("/v1/chat/completions", responses=_MAY_STREAM)
    async def create_chat_completion(body: chat.ChatBody) -> Response:
        return answer(body, chat.ChatWriter)

    @app.post("/v1/completions", responses=_MAY_STREAM)
    async def create_completion(body: completions.CompletionBody) -> Response:
        return answer(body, completions.CompletionWriter)

    @app.post("/v1/responses", responses=_MAY_STREAM)
    async def create_response(body: responses.ResponseBody) -> Response:
        return answer(body, ResponseWriter)

    @app.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
    async def find_response() -> None:
        raise APIError(404, responses.STATELESS)

    @app.post("/v1/messages", responses=_MAY_STREAM)
    async def create_message(body: messages.MessageBody) -> Response:
        return answer(body, messages.MessageWriter)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: messages.CountBody) -> dict[str, int]:
        service.check_model(body.model)
        return {"input_tokens": await service.count_tokens(body.to_request())}


def _add_status_routes(app: FastAPI, service: Service) -> None:
    name, created, context = service.settings.model_name, int(time.time()), service.llm.max_context
    # The two protocols' fields do not clash, so one object serves both.
    model = {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "fusewright",
        "max_model_len": context,
    }
    model |= {"type": "model", "display_name": name, "max_input_tokens": context, "lifecycle": "active"}
    model["created_at"] = datetime.fromtimestamp(created, UTC).isoformat()

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}

    @app.get("/v1/models/{model_id:path}")
    async def retrieve_model(model_id: str) -> dict[str, Any]:
        service.check_model(model_id)
        return model

    @app.get("/health")
    async def health() -> dict[str, str]:
        service.check_health()
        return {"status": "ok"}

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)
