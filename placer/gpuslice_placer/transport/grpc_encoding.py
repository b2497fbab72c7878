"""Encoding of long answers part by part, since encoding a large message at once would stall the event loop.

Protobuf parses the concatenation of several messages as one message, whose repeated fields have the items of all.
"""

import io
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from gpuslice_placer.api.paging import Parts
from gpuslice_shared.v1 import placer_pb2 as pb

_BLOCK_PARTS = 1000


async def encode(message_type: type[Message], parts: Parts) -> bytes:
    """Return the encoded message that the parts make up."""
    encoded = io.BytesIO()
    async with aclosing(parts):
        async for part in parts:
            encoded.write(message_type(**part).SerializeToString())
    return encoded.getvalue()


async def encode_reversed(message_type: type[Message], parts: Parts) -> bytes:
    """Return the encoded message that the parts make up when they are taken from the last to the first."""
    blocks: list[bytes] = []
    block: list[bytes] = []
    async with aclosing(parts):
        async for part in parts:
            block.append(message_type(**part).SerializeToString())
            if len(block) == _BLOCK_PARTS:
                blocks.append(b"".join(reversed(block)))
                block.clear()
    return b"".join(reversed(blocks + block))


def add_service(service: object, server: grpc.aio.Server) -> None:
    """Serve `Placer` with the methods of `service`. Unlike the generated function, this lets them return bytes."""
    descriptor = pb.DESCRIPTOR.services_by_name["Placer"]
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
    for method in descriptor.methods:
        handler = (
            grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
        )
        parse = GetMessageClass(method.input_type).FromString
        handlers[method.name] = handler(getattr(service, method.name), parse, _serialise)
    # The methods are not also added as "registered" ones: gRPC's asyncio server would then wait on one task for each
    # method, anew for every call.
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(descriptor.full_name, handlers)])


def _serialise(answer: Message | bytes) -> bytes:
    return answer if isinstance(answer, bytes) else answer.SerializeToString()
