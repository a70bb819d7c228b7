"""The routes, and the server's life."""

import asyncio
import hmac
import json
import os
import socket
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import fastapi
import uvicorn
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from packmul._server.errors import ApiError
from packmul._server.service import Reply, Service
from packmul._server.worker import Worker

LARGEST_BODY = 4 << 20
# How long the answers under way have to finish, once the server is told to end.
GRACE_SECONDS = 3

_GONE = 499  # a status that no one will read


def create(service: Service, key: str | None) -> fastapi.FastAPI:
    app = fastapi.FastAPI(openapi_url=None)
    worker, watchers = service.worker, set[asyncio.Task[Any]]()
    card = {"id": service.name, "object": "model", "created": int(time.time())}
    card |= {"owned_by": "packmul", "max_model_len": service.context}

    async def check_key(request: fastapi.Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        right = key is None or hmac.compare_digest(
            given.strip().encode("latin-1"), os.fsencode(key)
        )
        if key is not None and not (right and scheme.lower() == "bearer"):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def answer(request: fastapi.Request, prepare: Callable[[bytes], Reply]) -> Response:
        body = await _read_body(request)
        worker.check_room(1)
        reply = await asyncio.to_thread(prepare, body)
        worker.submit(reply.ticket)
        # With the body read, the only message left is that the client has gone, or has its reply.
        watchers.add(watcher := asyncio.ensure_future(request.receive()))
        watcher.add_done_callback(watchers.discard)
        watcher.add_done_callback(lambda _: worker.withdraw(reply.ticket, ApiError(_GONE, "gone")))
        if not reply.ticket.streaming:
            return _json(await reply.whole())
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(_events(reply), headers=headers, media_type="text/event-stream")

    v1 = fastapi.APIRouter(prefix="/v1", dependencies=[fastapi.Depends(check_key)])

    @v1.post("/chat/completions")
    async def chat(request: fastapi.Request) -> Response:
        return await answer(request, service.chat)

    @v1.post("/completions")
    async def complete(request: fastapi.Request) -> Response:
        return await answer(request, service.complete)

    @v1.get("/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @v1.get("/models/{name:path}")
    async def model(name: str) -> Response:
        if name != service.name:
            raise ApiError(404, f"the only model is {service.name}", "model", "model_not_found")
        return _json(card)

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ok", "requests": worker.taken})

    app.include_router(v1)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


def serve(service: Service, key: str | None, listener: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C."""
    config = uvicorn.Config(
        create(service, key),
        lifespan="off",
        log_level="warning",
        timeout_graceful_shutdown=GRACE_SECONDS + 1,
    )
    _Server(config, service.worker).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, worker: Worker) -> None:
        super().__init__(config)
        self._worker = worker

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.start()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._worker.close)
        await super().shutdown(sockets)
        self._worker.close()
        if tasks := self.server_state.tasks:  # after a second signal, which is not waited out
            await asyncio.wait(tasks, timeout=1)
        self._worker.join(GRACE_SECONDS)


async def _read_body(request: fastapi.Request) -> bytes:
    refusal = ApiError(413, f"the body is over the limit of {LARGEST_BODY:,} bytes")
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise refusal
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > LARGEST_BODY:
            raise refusal
    return bytes(body)


async def _events(reply: Reply) -> AsyncIterator[str]:
    try:
        async for chunks in reply.chunks():
            yield "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    except ApiError as error:
        yield f"data: {json.dumps(error.body())}\n\n"
    else:
        yield "data: [DONE]\n\n"


def _json(content: Any, status: int = 200, headers: Any = None) -> Response:
    """In ASCII, since a message may quote half of a surrogate pair."""
    return Response(json.dumps(content), status, headers, "application/json")


async def _refuse(request: fastapi.Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.url.path}: {error.detail}"
        headers, error = error.headers, ApiError(error.status_code, message)
    elif not isinstance(error, ApiError):
        status = _GONE if isinstance(error, ClientDisconnect) else 500
        error = ApiError(status, f"unexpected {error!r}")
    extra = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
    return _json(error.body(), error.status, extra.get(error.status, headers))
