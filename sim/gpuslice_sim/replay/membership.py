"""Queues' `users` and `groups` in replay, where no agent or token tells a user's groups."""

from gpuslice_placer.engine.model.config import DEFAULT_QUEUE, SchedulerConfig
from gpuslice_placer.engine.model.membership import QueueAccess
from gpuslice_shared.spec.request import Request
from gpuslice_sim.replay.events import Event


def with_queues(event: Event, config: SchedulerConfig, default_user: str) -> Event:
    """Return the event with a queue chosen for each of its requests, or raise `Denied` as the placer would."""
    if not (event.requests or event.request or event.spec) or not any(q.has_members for q in config.queues.values()):
        return event

    def routed(request: Request) -> Request:
        access = QueueAccess(config, request.user or default_user, frozenset(event.groups or ()))
        chooser = access
        if event.groups is None:
            # Recorded history has no groups. So the user passes for a member of each, but none chooses the queue.
            chooser = access._replace(exempt=True)
            every_group = frozenset(group for spec in config.queues.values() for group in spec.groups or ())
            access = access._replace(groups=every_group)
        if "queue" not in request.model_fields_set and (queue := chooser.choose()) != DEFAULT_QUEUE:
            request = request.model_copy(update={"queue": queue})
        access.require(request.queue)
        return request

    if event.spec:
        spec = event.spec.model_copy(update={"replica": routed(event.spec.replica)})
        return event.model_copy(update={"spec": spec})
    if event.request:
        return event.model_copy(update={"request": routed(event.request)})
    return event.model_copy(update={"requests": tuple(map(routed, event.requests or ()))})
