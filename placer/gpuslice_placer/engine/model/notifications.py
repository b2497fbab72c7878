"""Messages for people, which leave the placer by mail, chat or webhook. The package `notifications` sends them."""

from typing import Literal, NamedTuple

# What an entry under `notify` can subscribe to. "requested" is everything that is meant for one user.
Event = Literal["requested", "unhealthy", "host_down", "outside"]


class Notification(NamedTuple):
    """A plain-text message. It is stored as JSON, so its fields must keep their names."""

    event: Event
    at: float  # When it happened.
    subject: str
    body: str
    user: str = ""  # Whom it is for. It is empty for the admins' events.
    alert: str = ""  # For an admins' event, the name of the lasting condition that it reports.


class OutboxEntry(NamedTuple):
    """A notification that waits to be sent to one destination."""

    id: str  # Ids sort in the order in which the entries were made.
    destination: str  # The destination's key, which holds nothing secret.
    notification: Notification
