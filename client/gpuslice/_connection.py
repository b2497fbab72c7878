"""A client's connections to the placers: channel options, failover to a standby, and credentials."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import grpc

from gpuslice import _config, _grpc_log
from gpuslice_shared.base.agent_socket import DEFAULT_SOCKET, ask_agent
from gpuslice_shared.base.errors import BadInput, Denied, Error, Unavailable
from gpuslice_shared.base.yaml_files import read_bytes
from gpuslice_shared.rpc import keepalive_options

C = TypeVar("C")
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.max_receive_message_length", -1),
]
# Despite its name, this is the time that one attempt has for the TCP, TLS and HTTP/2 handshakes: three round trips.
_CONNECT_TIMEOUT = "grpc.min_reconnect_backoff_ms"
_ONE_PLACER = [(_CONNECT_TIMEOUT, 10_000), *keepalive_options()]
# A call waits this long for a silent placer before it tries the next, so these times bound a failover.
_WITH_STANDBY = [(_CONNECT_TIMEOUT, 3000), *keepalive_options(interval_ms=1000, timeout_ms=3000)]
# A placer that kept a call waiting for longer than the first of these times is skipped for the second.
_SLOW_FAILURE_S = 2.5
_SKIP_S = 3.0
_VOUCHER_REFRESH_S = 120  # This is well within a voucher's validity, so an older one can bridge an agent's restart.


class _CachedVoucher(NamedTuple):
    """The last voucher that the agent gave, and when to ask for a new one."""

    secret: str
    refresh_at: float  # On the monotonic clock.


class Access:
    """A client's way to the cluster: the placers' addresses, which of them to call now, and the credentials to send.

    Arguments override client.yaml, which is not read at all if both an address and a token are given.
    """

    def __init__(
        self, config: str | Path | None, address: str | Sequence[str] | None, token: str | None, ca: str | Path | None
    ) -> None:
        if address and token:
            configured = _config.ClientConfig(placers=(), token=None, ca=None, agents={})
        else:
            configured = _config.load(Path(config) if config else None)
        if configured.via and not (address or configured.placers):
            raise _config.NoPlacer(configured.via)
        self.addresses = _config.addresses(address or configured.placers)
        self.agents = configured.agents
        setting = configured.default_queue()
        self.queue = setting[0] if setting else None  # The queue for requests that name none.
        self.ca = Path(ca) if ca else configured.ca
        self._token = token or configured.token
        if self._token and not (self._token.isascii() and self._token.isprintable()):
            raise BadInput("token: must be printable ASCII")
        self.current = 0  # The index of the address that the next call goes to.
        self._skipped_until = [0.0] * len(self.addresses)
        self._vouching_agent = next(iter(self.agents.values()), DEFAULT_SOCKET)
        self._voucher: _CachedVoucher | None = None

    def channels(self, plain: Callable[..., C], secure: Callable[..., C]) -> list[C]:
        """Return a channel to each address. `plain` and `secure` are gRPC's blocking or asyncio constructors."""
        options: list[Any] = _OPTIONS + (_WITH_STANDBY if len(self.addresses) > 1 else _ONE_PLACER)
        with _grpc_log.level_applied():
            if self.ca is None:
                return [plain(address, options) for address in self.addresses]
            pem = read_bytes(self.ca) if isinstance(self.ca, Path) else self.ca.encode()
            trusted = grpc.ssl_channel_credentials(pem)
            return [secure(address, trusted, options) for address in self.addresses]

    def pass_over(self, failed: int, silent_s: float = 0) -> None:
        """Turn to the next placer, after a call to number `failed` has waited `silent_s` seconds in vain.

        A placer that kept the call waiting is skipped for a while. Otherwise the client would wait for a frozen leader
        a second time, just as the standby takes over.
        """
        now = time.monotonic()
        count = len(self.addresses)
        if silent_s > _SLOW_FAILURE_S:
            self._skipped_until[failed] = now + _SKIP_S
        in_turn = [(failed + step) % count for step in range(1, count + 1)]
        self.current = next((placer for placer in in_turn if self._skipped_until[placer] <= now), in_turn[0])

    def metadata(self) -> tuple[tuple[str, str]]:
        """Return the gRPC metadata that authenticates a call: the token, or else a voucher from this host's agent."""
        return (("authorization", f"Bearer {self._token or self._voucher_secret()}"),)

    def discard_voucher(self) -> bool:
        """Forget the voucher that the placer has refused, and return whether there was one.

        If there was, a new one may be accepted, as when the agent has changed its key.
        """
        had_voucher = self._voucher is not None
        self._voucher = None
        return had_voucher

    def _voucher_secret(self) -> str:
        """Return a fresh voucher, or the last one while the agent gives no other."""
        cached = self._voucher  # It is read once, since another thread may discard it.
        if cached is not None and time.monotonic() <= cached.refresh_at:
            return cached.secret
        try:
            secret: str = ask_agent(self._vouching_agent, op="vouch")["voucher"]
        except Error as error:
            if cached is not None:
                return cached.secret
            # A socket that exists but does not answer belongs to an agent that is restarting, so callers try again.
            is_restarting = isinstance(error, Unavailable) and self._vouching_agent.exists()
            kind = Unavailable if is_restarting else Denied
            raise kind(f"client.yaml has no token, and no agent vouches for you here ({error})") from None
        self._voucher = _CachedVoucher(secret, time.monotonic() + _VOUCHER_REFRESH_S)
        return secret
