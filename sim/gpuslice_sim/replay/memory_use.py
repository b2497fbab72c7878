"""The replay's `use` event: a grant's work takes an amount of GPU memory, and its agents let it grow or stop it."""

from gpuslice_placer.engine.engine import Engine
from gpuslice_placer.engine.explain.messages import holders
from gpuslice_placer.engine.handlers import resize
from gpuslice_placer.engine.model.records import Grant, Reason, Slot, replace


def apply(engine: Engine, grant: Grant, mib: int, member: int | None) -> Grant:
    """Have one member, or each, use `mib` on every device. If it cannot, the grant fails, as its command would."""
    for rank, slot in enumerate(grant.slots):
        if member not in (None, rank) or slot.state != "ready":
            continue
        if obstacle := _grow(engine, slot, mib):
            message = f"The slot holds {mib:,} MiB on a device, and cannot grow that far: {obstacle}."
            stopped = engine.lifecycle.put_slot(
                replace(engine.state.hosts[slot.host].slots[slot.id], out_of_memory=True)
            )
            told = engine.lifecycle.notify(stopped, slot.host, "overrun", message)
            return engine.lifecycle.end(told, "failed", Reason("failed", message))
    return engine.state.grants[grant.id]


def _grow(engine: Engine, slot: Slot, mib: int) -> str | None:
    """Grow the slot's devices to at least `mib`, or return what is in the way."""
    host = engine.state.hosts[slot.host]
    for device in slot.devices:
        gpu = host.by_uuid[device.gpu]
        if mib <= device.memory_mib:
            continue
        if not slot.max_memory_mib:
            return f"it was granted {device.memory_mib:,} MiB, and has no max_memory"
        if mib > slot.max_memory_mib:
            return f"its max_memory is {slot.max_memory_mib:,} MiB"
        if mib - device.memory_mib > gpu.unbooked_mib:
            return f"only {gpu.unbooked_mib:,} MiB more are free{holders(engine.state, gpu)}"
    resize.book_held(engine, slot, [max(mib, device.memory_mib) for device in slot.devices], slot.revision)
    booked = host.slots[slot.id]
    short = [device.gpu for device in booked.devices if device.memory_mib < mib]
    return booked.refused_growth[short[0]] if short else None
