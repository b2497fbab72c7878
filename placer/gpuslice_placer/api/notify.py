"""The use case that tries the destinations of notifications."""

import asyncio

from gpuslice_placer.notifications.notifier import Notifier
from gpuslice_placer.permissions import Caller
from gpuslice_placer.views.grants import View
from gpuslice_placer.writer.writer import Writer
from gpuslice_shared.base.errors import Blocked
from gpuslice_shared.spec.fields import InputModel, Name


class _Recipient(InputModel):
    user: Name


class NotifyApi:
    """Sends test messages. Only an admin may."""

    def __init__(self, writer: Writer, notifier: Notifier | None) -> None:
        self._writer = writer
        self._notifier = notifier

    async def test(self, caller: Caller, user: str | None) -> list[View]:
        """Send a message to every destination at once, past the outbox, and return each outcome."""
        caller.require_admin()
        recipient = _Recipient.parse({"user": user or caller.user}).user
        senders = list(self._notifier.senders.values()) if self._notifier else []
        if not senders:
            raise Blocked("the placer's config has no entry under `notify`; add one, and reload the placer")
        await self._writer.apply_durably(lambda _: self._writer.audit(caller, "notify test", recipient))
        views: list[View] = []
        sends = []
        for sender in senders:
            destination = sender.channel.destination
            views.append({"entry": sender.entry, "scheme": destination.scheme, "on": destination.on})
            body = f"{caller.user} ran `gpuslice notify test`. This destination hears of: {', '.join(destination.on)}."
            sends.append(sender.send(recipient, "Test message", body))
        return [view | {"error": error} for view, error in zip(views, await asyncio.gather(*sends), strict=True)]
