"""A server that stops while calls are under way."""

import asyncio

import grpc

from gpuslice_placer.transport.grpc_calls import OpenCalls


async def test_every_call_has_ended_once_the_wait_returns():
    ended = []

    async def endless(request, context):
        try:
            yield b""
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.1)
            ended.append(request)

    calls = OpenCalls()
    handler = grpc.method_handlers_generic_handler("s", {"Watch": grpc.unary_stream_rpc_method_handler(endless)})
    server = grpc.aio.server(handlers=[handler], interceptors=[calls])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        stream = channel.unary_stream("/s/Watch")(b"a")
        await stream.read()
        await server.stop(0)
        await calls.wait_ended()
        assert ended == [b"a"]
