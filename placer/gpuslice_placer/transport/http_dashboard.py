"""The dashboard's routes: the page's files, signing in and out, and `GET /overview`.

The files hold no data, so they need no token.
"""

from functools import partial
from pathlib import Path

from aiohttp import web
from pydantic_core import to_json

from gpuslice_placer.api.use_cases import UseCases
from gpuslice_shared.base import tokens

_FOLDER = Path(__file__).with_name("dashboard")
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_NOT_SERVED = (".py", ".pyc")


class Dashboard:
    """The handlers of the dashboard's own routes. The page makes its calls through `HttpApi`."""

    def __init__(self, api: UseCases) -> None:
        self._api = api

    def routes(self) -> list[web.RouteDef]:
        """Return the routes. The files are read now, so that an upgrade under a running placer changes no page."""
        files = {
            f"/{path.relative_to(_FOLDER)}": path
            for path in _FOLDER.rglob("*")
            if path.is_file() and path.suffix not in _NOT_SERVED
        }
        files["/"] = files["/index.html"]
        routes = [
            web.get(route, partial(_file, path.read_bytes(), _CONTENT_TYPES.get(path.suffix, "text/plain")))
            for route, path in files.items()
        ]
        routes += [web.post("/ui/sign-in", self._sign_in), web.post("/ui/sign-out", self._sign_out)]
        return [*routes, web.get("/overview", self._overview)]

    async def _sign_in(self, request: web.Request) -> web.Response:
        """Trade a link's code, which comes as the bearer token, for a session."""
        return web.json_response({"session": self._api.sign_in.sign_in(_secret_of(request) or "")})

    async def _sign_out(self, request: web.Request) -> web.Response:
        self._api.sign_in.sign_out(_secret_of(request) or "")
        return web.json_response({})

    async def _overview(self, request: web.Request) -> web.Response:
        """Answer in the JSON of release 0.3.0, for programs that read this route. The page calls `GetOverview`."""
        # This route has only ever taken tokens, and the page, which has the sessions, does not use it.
        caller = self._api.tokens.authenticate(_secret_of(request), tokens_only=True)
        page = await self._api.fleet.overview(caller, {key: value for key, value in request.query.items() if value})
        return web.Response(body=to_json(page), content_type="application/json", charset="utf-8")


def _secret_of(request: web.Request) -> str | None:
    return tokens.bearer(request.headers.get("Authorization", ""))


async def _file(content: bytes, content_type: str, _: web.Request) -> web.Response:
    return web.Response(body=content, content_type=content_type, charset="utf-8")
