"""The HTTP API: a route for each call in `placer.proto`, with protobuf's JSON.

Each route calls the method of `PlacerService` that gRPC calls, so the two transports cannot differ in a check.
"""

import asyncio
import io
import json
from collections.abc import AsyncIterator, Callable, Iterator
from functools import cache, partial
from typing import NoReturn
from urllib.parse import quote

from aiohttp import web
from aiohttp.http import HttpProcessingError
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.descriptor_pb2 import MethodOptions
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

from gpuslice_placer.api.tokens import Tokens
from gpuslice_placer.transport import http_json, http_server, openapi
from gpuslice_placer.transport.grpc_auth import Metadata, admit
from gpuslice_placer.transport.grpc_service import PlacerService
from gpuslice_placer.transport.http_errors import Failure
from gpuslice_placer.writer.pacer import Pacer
from gpuslice_shared.base.errors import BadInput, Denied, Error, NotFound
from gpuslice_shared.v1 import placer_pb2

MAX_BODY_BYTES = 4 * 2**20
_SERVICE = placer_pb2.DESCRIPTOR.services_by_name["Placer"]
_MAX_INLINE_BODY_BYTES = 2**13  # A longer body is parsed in a thread, so that other calls go on meanwhile.
_CHUNK_BYTES = 2**16
_TOKEN_CHECK_INTERVAL_S = 1.0
_Answers = AsyncIterator[Message | bytes]


class _Context:
    """An HTTP request in the form of a gRPC call's context, as far as `PlacerService` uses one."""

    def __init__(self, request: web.Request) -> None:
        self._request = request

    def invocation_metadata(self) -> Metadata:
        """Return only the `Authorization` header. A browser adds cookies by itself, so none may authenticate."""
        return [("authorization", value) for value in self._request.headers.getall("Authorization", ())]

    def peer(self) -> str:
        address = self._request.remote or ""
        return f"ipv6:[{quote(address)}]:0" if ":" in address else f"ipv4:{address}:0"

    async def abort(self, code: StatusCode, details: str) -> NoReturn:
        raise Failure(code, details)


class HttpApi:
    """The handlers of the API's routes."""

    def __init__(self, service: PlacerService, tokens: Tokens, pacer: Pacer) -> None:
        self._service = service
        self._tokens = tokens
        self._pacer = pacer

    def routes(self, *, public: bool) -> Iterator[web.RouteDef]:
        """Yield the API's routes, and the same under `/ui`, which is private to the dashboard's page.

        `public` is the setting `http_api`. Without it only the page is served, and only with the calls that read.
        """
        yield web.get("/openapi.json", _describe_api if public else _refuse_api)
        for method in _SERVICE.methods:
            call = partial(self._call, method)
            only_reads = method.GetOptions().idempotency_level == MethodOptions.NO_SIDE_EFFECTS
            yield web.post(_path_of(method), call if public else _refuse_api)
            yield web.post(f"/ui/{method.name}", call if public or only_reads else _refuse_change)

    async def _call(self, method: MethodDescriptor, request: web.Request) -> web.StreamResponse:
        context = _Context(request)
        check_token = partial(admit, self._tokens, _path_of(method), context.invocation_metadata())
        check_token()  # This comes first, so that no body is held or parsed for a stranger.
        message = await _read_message(request, GetMessageClass(method.input_type))
        call = getattr(self._service, method.name)(message, context)
        answer_type = GetMessageClass(method.output_type)
        if method.server_streaming:
            return await self._stream(request, call, answer_type, check_token)
        answer = await call
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        await response.prepare(request)
        await self._send(request, response, http_json.pieces(answer, answer_type))
        return response

    async def _stream(
        self, request: web.Request, answers: _Answers, answer_type: type[Message], check_token: Callable[[], None]
    ) -> web.StreamResponse:
        """Send each answer as a line of JSON. An error comes after the status has been sent, so it is a line too."""
        # Without the second header, nginx would hold lines back.
        response = web.StreamResponse(headers={"Content-Type": "application/jsonl", "X-Accel-Buffering": "no"})
        await response.prepare(request)
        try:
            while answer := await _next_answer(answers, check_token):
                await self._send(request, response, http_json.pieces(answer, answer_type))
        except Failure as failure:
            await _write(request, response, f"{json.dumps(failure.body)}\n")
        return response

    async def _send(self, request: web.Request, response: web.StreamResponse, pieces: Iterator[str]) -> None:
        """Send the pieces in chunks. They are made only as fast as the client takes them."""
        chunk = io.StringIO()
        async for piece in self._pacer.paced(pieces):
            chunk.write(piece)
            if chunk.tell() >= _CHUNK_BYTES:
                await _write(request, response, chunk.getvalue())
                chunk = io.StringIO()
        await _write(request, response, chunk.getvalue())


def _path_of(method: MethodDescriptor) -> str:
    return f"/{_SERVICE.full_name}/{method.name}"


async def _read_message(request: web.Request, message_type: type[Message]) -> Message:
    """Return the message in the body, whatever its `Content-Type` says, since `curl -d` calls any body a form."""
    too_long = Failure(StatusCode.RESOURCE_EXHAUSTED, f"the body may have at most {MAX_BODY_BYTES // 2**20} MiB")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_long
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise BadInput("the body must not be compressed")
    try:
        async with asyncio.timeout(http_server.CLIENT_TIMEOUT_S):
            body = await request.clone(client_max_size=MAX_BODY_BYTES).read()
    except web.HTTPRequestEntityTooLarge:
        raise too_long from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise BadInput("the body is not valid HTTP") from None
    except TimeoutError:
        message = f"the body did not arrive within {http_server.CLIENT_TIMEOUT_S:g} seconds"
        raise Failure(StatusCode.DEADLINE_EXCEEDED, message) from None
    if len(body) > _MAX_INLINE_BODY_BYTES:
        return await asyncio.to_thread(http_json.parse, body, message_type)
    return http_json.parse(body, message_type)


async def _next_answer(answers: _Answers, check_token: Callable[[], None]) -> Message | bytes | None:
    """Return a stream's next answer, or None at its end.

    The service checks the token before each answer. It is also checked while none comes, so that a quiet stream ends.
    """
    coming = asyncio.ensure_future(anext(answers, None))
    try:
        while not coming.done():
            check_token()
            await asyncio.wait([coming], timeout=_TOKEN_CHECK_INTERVAL_S)
        return coming.result()
    except Error as error:
        raise Failure.of(error) from None
    finally:
        coming.cancel()


async def _write(request: web.Request, response: web.StreamResponse, text: str) -> None:
    """Write to the client. If that takes too long or it has gone, drop the connection and cancel the handler."""
    try:
        async with asyncio.timeout(http_server.CLIENT_TIMEOUT_S):
            await response.write(text.encode())
    except OSError:  # TimeoutError is one.
        if request.transport:
            request.transport.abort()
        raise asyncio.CancelledError from None


@cache
def _openapi_text() -> str:
    return json.dumps(openapi.document(_SERVICE))


async def _describe_api(_: web.Request) -> web.Response:
    """Return the OpenAPI document. It holds no data, so it needs no token."""
    return web.json_response(text=_openapi_text())


async def _refuse_api(_: web.Request) -> NoReturn:
    raise NotFound("the HTTP API is off; `http_api: true` in the placer's config turns it on")


async def _refuse_change(_: web.Request) -> NoReturn:
    raise Denied("the dashboard only reads, since the placer's config lacks `http_api: true`")
