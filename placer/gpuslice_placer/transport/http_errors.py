"""Errors over HTTP: the status for each gRPC code, and the JSON body that all of them have."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode

from gpuslice_placer.transport.grpc_auth import code_for
from gpuslice_shared.base.errors import Error

log = logging.getLogger(__name__)
STATUSES = {
    StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    StatusCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    StatusCode.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    StatusCode.UNIMPLEMENTED: HTTPStatus.METHOD_NOT_ALLOWED,
    StatusCode.DEADLINE_EXCEEDED: HTTPStatus.REQUEST_TIMEOUT,
    StatusCode.ALREADY_EXISTS: HTTPStatus.CONFLICT,
    StatusCode.FAILED_PRECONDITION: HTTPStatus.CONFLICT,
    StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    StatusCode.INTERNAL: HTTPStatus.INTERNAL_SERVER_ERROR,
    StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
}
_OVERVIEW = "/overview"  # Programs that were written for release 0.3.0 read this route's errors under the key `error`.


class Failure(Exception):
    """A call's end with a gRPC code other than OK."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.body = {"code": code.name, "message": message}

    @classmethod
    def of(cls, error: Error) -> "Failure":
        return cls(code_for(error), str(error))


@web.middleware
async def as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Answer every error, the router's too, with `{"code", "message"}`."""
    try:
        return await handler(request)
    except Failure as failure:
        return _response(request, failure)
    except Error as error:
        return _response(request, Failure.of(error))
    except web.HTTPNotFound:
        return _response(request, Failure(StatusCode.NOT_FOUND, "no such page or call"))
    except web.HTTPMethodNotAllowed as error:
        message = f"this address takes only {' and '.join(sorted(error.allowed_methods))}"
        return _response(request, Failure(StatusCode.UNIMPLEMENTED, message), {"Allow": error.headers["Allow"]})
    except Exception as error:
        if isinstance(error, ConnectionError) and (request.transport is None or request.transport.is_closing()):
            return web.Response()  # The client has gone, which is no fault. aiohttp drops this answer quietly.
        if request.writer.output_size:
            raise  # The answer has begun, so all that aiohttp can do is to log the error and cut the answer off.
        log.exception("an HTTP call of %r failed", request.path)
        return _response(request, Failure(StatusCode.INTERNAL, "the placer failed; its log has the cause"))


def _response(request: web.Request, failure: Failure, headers: Mapping[str, str] | None = None) -> web.Response:
    body = failure.body | {"error": str(failure)} if request.path == _OVERVIEW else failure.body
    response = web.json_response(body, status=STATUSES[failure.code], headers=headers)
    if failure.code is StatusCode.UNAUTHENTICATED:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
