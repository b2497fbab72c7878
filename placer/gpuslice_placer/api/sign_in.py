"""The use cases that sign a browser in to the dashboard, and out again.

A caller with a token or a voucher asks for a link. The link holds a code in its fragment, which a browser sends to no
server, so no proxy logs it. The page trades the code for a session, and sends that as its bearer token.
"""

import socket
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

from gpuslice_placer.api.tokens import Tokens, Unauthenticated
from gpuslice_placer.config import PlacerConfig
from gpuslice_placer.permissions import Caller
from gpuslice_placer.views.grants import View
from gpuslice_shared.base.errors import Blocked
from gpuslice_shared.spec.address import joined, split


class DashboardAddress(NamedTuple):
    """Where a browser finds the dashboard."""

    url: str
    # Whether the dashboard is served wherever gRPC is. The name by which a client reaches the placer is then better
    # than the one in `url`, since it is known to resolve there and to be in the certificate.
    at_placers_host: bool

    @classmethod
    def of(cls, config: PlacerConfig) -> "DashboardAddress | None":
        """Return the address that follows from the config, or None if the dashboard is off."""
        if config.dashboard is None:
            return None
        if config.dashboard_url:
            return cls(config.dashboard_url, at_placers_host=False)
        scheme = "https" if config.tls else "http"
        host, port = split(config.dashboard)
        if _is_wildcard(host):
            return cls(f"{scheme}://{joined(socket.gethostname(), port)}/", at_placers_host=True)
        return cls(f"{scheme}://{joined(host, port)}/", at_placers_host=host == split(config.listen)[0])


def _is_wildcard(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_unspecified
    return False


class SignInApi:
    """Makes sign-in links, and begins and ends sessions. `Tokens` authenticates the sessions' calls."""

    def __init__(self, tokens: Tokens, address: DashboardAddress | None) -> None:
        self._tokens = tokens
        self._address = address

    async def create_link(self, caller: Caller) -> View:
        """Return a link that signs one browser in as the caller."""
        caller.require_no_session("make a sign-in link")
        if self._address is None:
            raise Blocked(
                "the dashboard is off; an admin turns it on with `dashboard: HOST:PORT` in placer.yaml and a restart "
                "of the placer. `gpuslice top` works without it"
            )
        code, expires_at = self._tokens.codes.issue(caller)
        url = f"{self._address.url}#code={code}"
        return {"url": url, "expires_at": expires_at, "at_placers_host": self._address.at_placers_host}

    def sign_in(self, code: str) -> str:
        """Use up a link's code, and return the secret of a new session."""
        caller = self._tokens.codes.get(code)
        if caller is None:
            raise Unauthenticated("this sign-in link has been used or has expired")
        self._tokens.session_caller(caller)  # The token or the host behind the link may have lapsed since.
        self._tokens.codes.discard(code)
        secret, _ = self._tokens.sessions.issue(caller)
        return secret

    def sign_out(self, secret: str) -> None:
        """End the session with this secret, if there is one."""
        self._tokens.sessions.discard(secret)
