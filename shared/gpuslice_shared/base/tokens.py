"""Bearer tokens, and the vouchers that stand in for them on GPU hosts.

An agent knows from the kernel which user is on its socket. It signs a short-lived voucher for that user, with a key
that it shares with the placer, so the users of a GPU host need no token of their own.
"""

import hashlib
import hmac
import secrets
from typing import NamedTuple
from urllib.parse import quote, unquote

NEEDED = "the call needs a valid token, sent as `authorization: Bearer TOKEN`"
VOUCHER_S = 600  # How long a voucher is valid.
SIGN_IN_CODE_S = 300  # How long the code in a link to the dashboard is valid.
SESSION_S = 8 * 3600  # How long the session lasts that such a code is traded for.
MAX_VOUCHER_GROUPS_BYTES = 48 * 1024  # A voucher leaves out the groups that come after this much.
_VOUCHER = "voucher"


def bearer(header: str) -> str | None:
    """Return the secret in an Authorization header, or None if its scheme is not Bearer."""
    scheme, _, secret = header.partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else None


def new_secret() -> str:
    """Return the secret for a new token."""
    return f"gpuslice_{secrets.token_hex(32)}"


def digest(secret: str) -> str:
    """Return the hash of a token's secret, which is all that the placer stores."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Voucher(NamedTuple):
    """An agent's statement that the bearer is this user of its host, and is in these Unix groups."""

    host: str
    user: str
    until: int  # The expiry, in seconds of the host's uptime, so that no two clocks need to agree.
    groups: tuple[str, ...] | None = None  # None gives the form without groups, the only one that release 0.3.0 has.

    def signed(self, key: str) -> str:
        """Return the voucher as a bearer secret, signed with the agent's key."""
        parts = [_VOUCHER, self.host, quote(self.user, safe=""), str(self.until)]
        if self.groups is not None:
            parts.append(_packed(self.groups))
        text = ":".join(parts)
        return f"{text}:{hmac.new(key.encode(), text.encode(), 'sha256').hexdigest()}"

    def is_signed(self, secret: str, key: str) -> bool:
        """Whether `secret` is this voucher, signed with `key`."""
        return hmac.compare_digest(self.signed(key).encode(), secret.encode())


def voucher_in(secret: str) -> Voucher | None:
    """Return what a secret claims, or None if it is not in a voucher's form. The signature is not checked here."""
    match secret.split(":"):
        case [kind, host, user, until, *rest, _] if kind == _VOUCHER and until.isdecimal() and len(until) < 20:
            groups = tuple(unquote(group) for group in rest[0].split(",") if group) if rest else None
            return Voucher(host, unquote(user), int(until), groups)
    return None


def _packed(groups: tuple[str, ...]) -> str:
    """Return the groups as ASCII text between commas. Only whole names are kept, since part of one could be another."""
    text = ",".join(quote(group, safe="", errors="replace") for group in groups)
    if len(text) > MAX_VOUCHER_GROUPS_BYTES:
        text, _, _ = text[: MAX_VOUCHER_GROUPS_BYTES + 1].rpartition(",")
    return text
