"""Views of the time series. Every bucket is a point, and a point lacks the figures that were not measured."""

from gpuslice_placer.store.series import Series
from gpuslice_placer.views.grants import View
from gpuslice_placer.writer.pacer import Steps
from gpuslice_placer.writer.recorder import SPANS, FleetKey, Recorder
from gpuslice_placer.writer.samples import ALL_QUEUES


def grant_history(grant_id: str, series: Series) -> View:
    """Return a grant's series as the message `GrantHistory`."""
    points = [
        _point(
            at,
            granted_mib=granted.peak,  # A mean would put a grant that has just grown below its own peak.
            used_mib=used.mean,
            peak_used_mib=used.peak,
            utilization=busy.mean,
            peak_utilization=busy.peak,
        )
        for at, (granted, used, busy) in series.buckets(series.start, series.end)
    ]
    return {"id": grant_id, "step_seconds": series.step, "points": points}


def fleet_history(recorder: Recorder, span: str, queue: str, now: float) -> Steps[View]:
    """Return the fleet's use and one queue's waits, over a span that ends now, as the message `FleetHistory`."""
    step, buckets = SPANS[span]
    until = (int(now) // step + 1) * step
    since = until - buckets * step
    use_series, wait_series = (
        recorder.fleet.get(key) or key.new_series() for key in (FleetKey(span), FleetKey(span, queue))
    )
    use = []
    for at, (down, gpus, granted_gpus, busy, usable, granted, used) in use_series.buckets(since, until):
        point = _point(
            at,
            hosts_down=down.peak,
            gpus=gpus.mean,
            granted_gpus=granted_gpus.mean,
            peak_granted_gpus=granted_gpus.peak,
            utilization=busy.mean,
            peak_utilization=busy.peak,
            usable_mib=usable.mean,
            granted_mib=granted.mean,
            used_mib=used.mean,
            peak_used_mib=used.peak,
        )
        use.append(point)
        yield
    waits = []
    for at, (waiting, longest, to_start) in wait_series.buckets(since, until):
        known_peaks = [peak for peak in (longest.peak, to_start.peak) if peak is not None]
        point = _point(
            at,
            waiting=waiting.mean,
            peak_waiting=waiting.peak,
            mean_wait_seconds=to_start.mean,
            longest_wait_seconds=max(known_peaks, default=None),
        )
        waits.append(point)
        yield
    return {"span": span, "step_seconds": step, "use": use, "queue": queue, "waits": waits, "queues": queues(recorder)}


def queues(recorder: Recorder) -> list[str]:
    """Return the names of the queues whose waits have been recorded."""
    return sorted({key.queue for key in recorder.fleet if key.queue is not None} - {ALL_QUEUES})


def _point(at: int, **figures: float | None) -> View:
    """Return a point. Figures are stored in single precision, so further digits would be noise."""
    return {"at": at} | {name: round(value, 2) for name, value in figures.items() if value is not None}
