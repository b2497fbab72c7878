"""Who is calling, and what they may do."""

import hashlib
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NoReturn

import grpc

from gpuslice_placer.config import Token
from gpuslice_placer.engine.records import Grant
from gpuslice_shared.errors import Denied

_REFUSAL = "the call needs a valid token, sent as `authorization: Bearer TOKEN`"


class Tokens(grpc.aio.ServerInterceptor):
    """Stands before every service, so that health and reflection need a token too."""

    def __init__(self, tokens: Iterable[Token]) -> None:
        self._by_hash = {token.sha256: token for token in tokens}

    def caller(self, metadata: Iterable[tuple[str, str | bytes]] | None) -> Token | None:
        for key, value in metadata or ():
            if key == "authorization":
                scheme, _, secret = str(value).partition(" ")
                if scheme.lower() == "bearer":
                    return self._by_hash.get(hashlib.sha256(secret.strip().encode()).hexdigest())
        return None

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        if self.caller(details.invocation_metadata):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> NoReturn:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, _REFUSAL)


def acting_as(caller: Token, user: str | None) -> str:
    if user not in (None, caller.user) and caller.role != "admin":
        raise Denied(f"user: only an admin may ask for another user; this token is {caller.user}'s")
    return user or caller.user


def require_owner(caller: Token, grant: Grant) -> None:
    if grant.user != caller.user and caller.role != "admin":
        raise Denied(f"grant {grant.name!r} is {grant.user}'s; only they or an admin may change it")


def require_admin(caller: Token) -> None:
    if caller.role != "admin":
        raise Denied(f"only an admin may do this; this token is {caller.user}'s")
