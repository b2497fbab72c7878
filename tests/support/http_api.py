"""A placer in the test's process that serves both gRPC and HTTP on loopback."""

import asyncio
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass

import aiohttp
import grpc

from gpuslice_placer.api.use_cases import UseCases
from gpuslice_placer.background.metrics import Metrics
from gpuslice_placer.transport import http_server
from gpuslice_placer.transport.grpc_auth import AuthInterceptor
from gpuslice_placer.transport.grpc_encoding import add_service
from gpuslice_placer.transport.grpc_service import PlacerService
from gpuslice_placer.transport.http_api import HttpApi
from gpuslice_placer.transport.http_dashboard import Dashboard
from testkit.postgres import free_port
from tests.support.use_cases import ROOT, placer_parts

PREFIX = "/gpuslice.v1.Placer/"


def bearer(secret):
    return {"authorization": f"Bearer {secret}"} if secret else {}


@dataclass
class Served:
    api: UseCases
    port: int
    session: aiohttp.ClientSession
    channel: grpc.aio.Channel

    async def token(self, role="admin"):
        """Return the secret and the id of a new token of bob's."""
        made = await self.api.tokens.create(ROOT, {"user": "bob", "role": role})
        return made["secret"], made["token"]["id"]

    async def post(self, method, secret, body=b"", prefix=PREFIX):
        """Return the status and the JSON of a call."""
        async with self.session.post(prefix + method, data=body, headers=bearer(secret)) as answer:
            return answer.status, await answer.json()

    @asynccontextmanager
    async def connection(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with closing(writer):
            yield reader, writer


@asynccontextmanager
async def served(folder, *, http_api=True, tls=None):
    folder.mkdir(exist_ok=True)
    async with placer_parts(folder) as (api, writer, link):
        service = PlacerService(api, Metrics(writer, link))
        server = grpc.aio.server(interceptors=[AuthInterceptor(api.tokens)])
        add_service(service, server)
        grpc_port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        routes = [*Dashboard(api).routes(), *HttpApi(service, api.tokens, writer.pacer).routes(public=http_api)]
        try:
            port = free_port()
            with http_server.bind(f"127.0.0.1:{port}") as listener:
                async with (
                    http_server.serve(listener, tls, routes),
                    aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session,
                    grpc.aio.insecure_channel(f"127.0.0.1:{grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel,
                ):
                    yield Served(api, port, session, channel)
        finally:
            await server.stop(0)
