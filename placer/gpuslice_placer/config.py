"""The placer's config file."""

import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from gpuslice_placer.destinations import Destination
from gpuslice_placer.engine.model.booking import booking_of
from gpuslice_placer.engine.model.config import DEFAULT_QUEUE, QueueSpec, SchedulerConfig
from gpuslice_placer.engine.model.membership import QueueAccess
from gpuslice_placer.permissions import Permits, Token
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.local_zone import local_zone
from gpuslice_shared.runtime.mqtt import BrokerConfig
from gpuslice_shared.spec.address import Address, require_loopback
from gpuslice_shared.spec.booking import BookingSpec
from gpuslice_shared.spec.fields import AnyCase, Duration, KeyProblem, Policy
from gpuslice_shared.spec.tls import Tls

DEFAULT_PATH = Path("/etc/gpuslice/placer.yaml")
_EARLY_WEEK = range(1_600_000_000, 1_600_604_800, 6 * 3600)  # A week in 2020, before any booking was written.


def _time_problem(spec: BookingSpec, now: float) -> str | None:
    """Say why a booking's times cannot be used if they are read at `now`, or return None if they can."""
    try:
        booking_of(spec, now, local_zone())
    except BadInput as error:
        return str(error)
    return None


class SiteConfig(SchedulerConfig):
    """The keys of `placer.yaml` that `gpuslice up` takes from its user. It chooses the others itself."""

    notify: Annotated[tuple[Destination, ...], Field(max_length=64)] = ()
    local_users: Permits | None = None  # What users with an agent's voucher may do. None refuses vouchers.

    @model_validator(mode="after")
    def _booking_times_are_usable(self) -> Self:
        """Refuse times that were never usable. Those that have only gone stale must not keep a placer from starting."""
        for index, spec in enumerate(self.bookings):
            problem = _time_problem(spec, time.time())
            if problem and all(_time_problem(spec, then) for then in _EARLY_WEEK):
                key, _, reason = problem.partition(": ")
                raise KeyProblem(("bookings", index, key), reason)
        return self


class PlacerConfig(SiteConfig):
    """The contents of `placer.yaml`."""

    broker: BrokerConfig
    tokens: Annotated[tuple[Token, ...], Field(min_length=1)]
    listen: Address = "127.0.0.1:7411"
    metrics: Address | None = None
    dashboard: Address | None = None
    dashboard_url: str | None = None  # Where browsers find the dashboard, if that is not its own address.
    http_api: bool = False  # Whether the dashboard's address also serves every call of the API.
    tls: Tls | None = None
    database: SecretStr | None = None  # A PostgreSQL URL. None means SQLite in `state_dir`.
    state_dir: Path = Path("/var/lib/gpuslice-placer")
    policy: Annotated[Policy, AnyCase] = "fragmentation"
    host_timeout: Duration = 20.0  # A host that is silent for this long is down.
    lost_after: Duration | None = None  # The grants of a host that is silent for this long are lost.
    max_pending: Annotated[int, Field(ge=1, le=10**12)] = 50_000  # For each user.
    history: Duration | None = None  # How long ended grants and runs are kept. None means for ever.
    audit_history: Duration | None = None  # How long the audit log's entries are kept. None means for ever.
    log_level: Annotated[Literal["debug", "info", "warning"], AnyCase] = "info"

    @field_validator("history", "audit_history", mode="before")
    @classmethod
    def _not_months(cls, value: object) -> object:
        """Refuse a duration such as `6M`. If months were meant and minutes taken, the history would be deleted."""
        if found := re.fullmatch(r"([0-9]+) *M", str(value)):
            raise BadInput(f"{value} may mean months or minutes; write {30 * int(found[1])}d or {found[1]}min")
        return value

    @field_validator("dashboard_url")
    @classmethod
    def _is_base_url(cls, url: str | None) -> str | None:
        """Return the URL with a slash at its end, without which the page's relative addresses would leave its path."""
        if url is None:
            return None
        if not re.fullmatch(r"(?i)https?://[^\s/?#@]+(/[^\s?#]*)?", url.strip()):
            raise BadInput("must be a URL such as https://example.org/gpus/, without a login, a ? or a #")
        return url.strip().rstrip("/") + "/"

    @property
    def sqlite_file(self) -> Path:
        return self.state_dir / "gpuslice.db"

    def warnings(self) -> Iterator[str]:
        """Yield a sentence for each setting that is valid but probably a mistake."""
        for permits in filter(None, (self.local_users, *self.tokens)):
            for name in permits.queues:
                try:
                    self.require_queue(name)
                except BadInput as error:
                    yield f"a token or local_users is bound to a wrong {error}"
        for name, spec in self.queues.items():
            if spec.limit and spec.limit < (spec.quota or 0):
                yield f"queue {name} has a limit below its quota"
        if self.dashboard_url and not self.dashboard:
            yield "dashboard_url has no effect without `dashboard`, the address at which the placer listens"
        now = time.time()
        for booking in self.bookings:
            if problem := _time_problem(booking, now):
                yield f"booking {booking.name} has no time left: {problem}"
            elif booking_of(booking, now, local_zone()).ends_at <= now:
                yield f"booking {booking.name} is over; correct its times, or take it out"
        default = self.queues.get(DEFAULT_QUEUE, QueueSpec())
        is_for_anyone = self.local_users and QueueAccess(self, "", bound_to=self.local_users.queues).may_use(
            DEFAULT_QUEUE
        )
        if is_for_anyone and default.limit is None and any(spec.has_members for spec in self.queues.values()):
            yield "any local user may borrow every free GPU in queue default; give it a `limit`, or `groups` or `users`"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.tls:
            for key in ("listen", "metrics", "dashboard"):
                require_loopback(key, getattr(self, key), "tls")
        if self.database and not self.database.get_secret_value().startswith(("postgresql://", "postgres://")):
            raise KeyProblem("database", "must be a URL that begins with postgresql://; leave it out for SQLite")
        if self.lost_after and self.lost_after < self.host_timeout:
            raise KeyProblem("lost_after", "must be at least host_timeout")
        return self
