"""The HTTP response to a request for generation, which works only while its client is there."""

import asyncio
import contextlib
import time
from functools import partial

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from fusewright.llm import Delta
from fusewright.server import limits
from fusewright.server.errors import APIError
from fusewright.server.request import Choice, GenerationRequest, Writer, to_json
from fusewright.server.service import Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Answer(Response):
    def __init__(self, service: Service, request: GenerationRequest, writer: Writer, *, stream: bool) -> None:
        super().__init__()
        self._service, self._request, self._writer, self._is_streamed = service, request, writer, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(TimeoutError):  # the client has gone, or has stopped reading
            async with asyncio.timeout(None) as deadline:
                watcher = asyncio.create_task(_expire_on_disconnect(receive, deadline))
                try:
                    await self._respond(scope, receive, send)
                finally:
                    watcher.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, request, admitted = self._service, self._request, time.perf_counter()
        with service.admit(len(request.prompts) * request.n):
            choices = await service.prepare(request, float(Headers(scope=scope).get("content-length", "inf")))
            if self._is_streamed:
                return await self._stream(choices, send, admitted)
            await service.generate(choices, _keep, admitted)
            body = await asyncio.to_thread(lambda: to_json(self._writer.whole(choices)))
        await Response(body, media_type="application/json")(scope, receive, send)

    async def _stream(self, choices: list[Choice], send: Send, admitted: float) -> None:
        writer, write = self._writer, partial(_write, send)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(writer.encode(writer.start(choices)))
        try:
            await self._service.generate(
                choices, lambda choice, delta: write(writer.encode(writer.update(choice, delta))), admitted
            )
            last = writer.end(choices)
        except APIError as error:
            last = writer.fail(error)
        await write(writer.encode(last) + writer.last_line, more=False)


async def _write(send: Send, text: str, *, more: bool = True) -> None:
    if text or not more:
        async with asyncio.timeout(limits.STALL_SECONDS):
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})


async def _keep(choice: Choice, delta: Delta) -> None:
    choice.deltas.append(delta)


async def _expire_on_disconnect(receive: Receive, deadline: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    deadline.reschedule(0)
