"""Decides how many replicas a service should have, from its metrics and its daily curve.

As with Kubernetes' HorizontalPodAutoscaler, the count rises at once, and falls only to the peak of a recent window.
"""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from gpuslice_placer.engine.model.records import Grant, Service
from gpuslice_placer.engine.serving.curve import Curve, count_for, replicas_for
from gpuslice_placer.engine.serving.waking import Waking
from gpuslice_shared.base.units import counted, format_duration
from gpuslice_shared.spec.service import RATE, Scaling

_RECHECK_CURVE_S = 900.0  # A curve is read at least this often, since summer time may have begun or ended.


class MetricSample(NamedTuple):
    """The last value of one metric."""

    value: float | None  # None if the query failed.
    at: float
    problem: str | None = None  # The query's error; or, beside a value, a warning that the data may be partial.


class Decision(NamedTuple):
    """The autoscaler's answer for one service."""

    wanted: int
    need: int  # The replicas that the load needs, without headroom.
    why: str  # A sentence for the user.
    wake_at: float = inf  # The time at which the answer may change without a new sample.


class _Readings(NamedTuple):
    """What a service's metrics say at one time."""

    needs: dict[str, int]  # The replicas that each metric needs, by its name and value as the user sees them.
    floor: float  # The most that any metric needs with its hysteresis added; infinite if one is missing.
    missing: str | None  # A clause about a metric that is missing or partial.
    stale_at: float  # The time at which the first sample becomes too old.


class Autoscaler:
    """The autoscaler of one service. It is not stored: a new placer has no samples, so it lowers no count."""

    def __init__(self) -> None:
        self.samples: dict[str, MetricSample] = {}  # By the metric's name.
        self._floor: float = 0  # The count may not fall below what this need calls for. See `_Readings.floor`.
        # The higher floors of the last `window`, each as (the time at which it leaves the window, the floor). They
        # fall from first to last, since a floor that is no higher than a later one can never matter.
        self._earlier_floors: list[tuple[float, float]] = []
        self._curve: tuple[Scaling, Curve] | None = None  # A cache, with the settings that it was built from.
        self._waking = Waking()

    def curve(self, scaling: Scaling) -> Curve | None:
        """Return the service's daily curve, if it has one."""
        if not scaling.curve:
            return None
        if self._curve is None or self._curve[0] is not scaling:
            self._curve = scaling, Curve(scaling)
        return self._curve[1]

    def value(self, name: str, scaling: Scaling, now: float) -> float | None:
        """Return a metric's value, or None if it has none that is recent."""
        sample = self.samples.get(name)
        return sample.value if sample and now < sample.at + scaling.stale_after else None

    def decide(self, service: Service, replicas: Iterable[Grant], now: float, utc_offset: float) -> Decision:
        """Return the count that the service should have now. This also moves the window on."""
        if service.deleted:
            return Decision(0, 0, "It is being deleted.")
        scaling = service.spec.scaling
        needs, floor, missing, stale_at = self._read_metrics(scaling, now, pushed=service.pushed)
        # The last floor counts too, since its load lasted until now.
        kept = self._waking.update(service.spec, replicas, now, has_load=max(floor, self._floor) > 0)
        self._slide_window(floor, now, scaling.window)
        wake_at = min([stale_at, *(until for until, _ in self._earlier_floors)])
        # A curve alone is followed exactly, so the cooldown applies only where a metric has a value.
        cooldown = scaling.cooldown if needs else 0

        curve_need = 0
        if curve := self.curve(scaling):
            curve_need = needs["the curve"] = curve.at(now + utc_offset)
            changes_at, _ = next(curve.changes(now + utc_offset), (inf, 0))
            wake_at = min(wake_at, max(changes_at - utc_offset, now + 1e-3), now + _RECHECK_CURVE_S)
        need = max(needs.values(), default=0)

        if service.fixed is not None:
            if missing or not needs:
                need = service.fixed
            return Decision(service.fixed, need, "The count was set by hand.", wake_at)
        if not scaling.targets:
            return Decision(scaling.min, scaling.min, "It has no figures to scale by, so the count is its min.")

        rise_to = count_for(scaling, need)
        window_peak = max([curve_need, self._floor, *(earlier for _, earlier in self._earlier_floors)])
        fall_to = count_for(scaling, window_peak)
        cooldown_ends_at = service.scaled_at + cooldown
        if fall_to < service.wanted and now < cooldown_ends_at:
            fall_to = count_for(scaling, inf)  # During the cooldown, only a lowered max makes the count fall.
            wake_at = min(wake_at, cooldown_ends_at)
        count = max(rise_to, min(fall_to, service.wanted))
        if kept and count == 0 and service.wanted and scaling.max:
            return Decision(1, need, kept.why, min(wake_at, kept.until))

        if missing:
            # The true need is unknown, so all of the count but its headroom is taken as needed.
            need = max(need, count - scaling.headroom, min(1, count))
            return Decision(count, need, _explain_held_count(service, missing), wake_at)
        return Decision(count, need, _explain_count(scaling, needs, count, rise_to), wake_at)

    def _read_metrics(self, scaling: Scaling, now: float, *, pushed: bool) -> _Readings:
        """Turn the samples into needs. `pushed` says that a rate has been pushed beside the service's curve."""
        needs = {}
        floor = 0.0
        missing = None
        stale_at = inf
        for name, metric in scaling.targets.items():
            value = self.value(name, scaling, now)
            if value is None:
                # A curve stands in for the rate, unless a query or an earlier push promises a measured one.
                curve_suffices = name == RATE and scaling.curve and not metric.query and not pushed
                is_missing = not curve_suffices
            else:
                needs[f"{name} {value:,g}"] = replicas_for(value, metric.target)
                floor = max(floor, replicas_for(value * (1 + scaling.hysteresis), metric.target))
                stale_at = min(stale_at, self.samples[name].at + scaling.stale_after)
                is_missing = bool(self.samples[name].problem)  # A value from partial data is only a lower bound.
            if is_missing:
                missing = _explain_missing(name, self.samples.get(name), scaling)
                floor = inf
        return _Readings(needs, floor, missing, stale_at)

    def _slide_window(self, floor: float, now: float, window: float) -> None:
        """Record the present floor. If it has fallen, the last one goes on counting for `window` seconds."""
        earlier = self._earlier_floors
        if floor < self._floor:
            earlier = [(until, higher) for until, higher in earlier if higher > self._floor]
            earlier.append((now + window, self._floor))
        self._floor = floor
        # An entry lies beyond the window if the window has been shortened, or the clock set back.
        self._earlier_floors = [(until, higher) for until, higher in earlier if now < until <= now + window]


def _explain_missing(name: str, sample: MetricSample | None, scaling: Scaling) -> str:
    if sample is None:
        return f"there is no figure for {name} yet"
    if sample.problem:
        return f"the query for {name} failed: {sample.problem}"
    return f"the figure for {name} is more than {format_duration(scaling.stale_after)} old"


def _explain_held_count(service: Service, missing: str) -> str:
    if service.pushed and len(service.spec.scaling.targets) == 1:
        return f"The count is held, since {missing}; `service scale --auto` goes by the curve alone."
    return f"The count is held, since {missing}."


def _explain_count(scaling: Scaling, needs: dict[str, int], count: int, rise_to: int) -> str:
    """Return a sentence that names the most demanding metric, and says why the count differs from its need."""
    name, need = max(needs.items(), key=lambda item: item[1])
    headroom = scaling.headroom if need > 0 else 0
    text = f"{name[0].upper()}{name[1:]} needs {counted(need, 'replica')}"
    if headroom:
        text += f", and {headroom} more for failures"
    if count > rise_to:
        return f"{text}; it scales down once the load has stayed lower."
    if count > need + headroom:
        return f"{text}; min is {count}."
    if count < need + headroom:
        return f"{text}; max is {count}."
    return f"{text}."
