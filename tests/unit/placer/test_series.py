"""Time series against a plain list of all their samples."""

import random
from statistics import fmean

import pytest

from gpuslice_placer.store.series import LifetimeSeries, RecentSeries


def random_samples(seed):
    """Return times and pairs of values, with unknown values and with silences of all lengths."""
    rng, at, samples = random.Random(seed), 1_800_000_000 + seed * 7, []
    for _ in range(300):
        at += rng.choices([3, 10, 200, 5000], [50, 50, 3, 0.5])[0]
        samples.append((at, [rng.randrange(80_000), rng.choice([None, 0, rng.randrange(100)])]))
    return samples


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("kind", [LifetimeSeries, RecentSeries])
def test_each_bucket_has_the_mean_and_the_peak_of_its_samples_or_is_a_gap(kind, seed):
    samples, series = random_samples(seed), kind(2, 10, 12)
    for number, (at, values) in enumerate(samples):
        series.add(at, values)
        assert len(series) <= 12
        if number % 50 == 0:
            series = kind(2, 10, 12).load(series.encode())
    if kind is LifetimeSeries:
        assert series.start <= samples[0][0]
        assert len(series) > 6
    else:
        assert series.step == 10
    since = series.start if kind is LifetimeSeries else series.end - 120
    assert series.end > samples[-1][0]
    for start, summaries in series.buckets(since, series.end + 3 * series.step):
        inside = [values for at, values in samples if start <= at < start + series.step]
        for metric, summary in enumerate(summaries):
            known = [values[metric] for values in inside if values[metric] is not None]
            assert summary == ((pytest.approx(fmean(known), rel=1e-5), max(known)) if known else (None, None))


def test_a_bucket_takes_more_samples_than_it_can_count():
    series = RecentSeries(1, 10, 2)
    for _ in range(70_000):
        series.add(0, [5])
    assert list(series.buckets(0, 10)) == [(0, [(5, 5)])]


def test_a_series_begins_again_when_the_clock_is_set_back_before_its_start():
    series = RecentSeries(1, 10, 4)
    series.add(10**9, [1])
    series.add(100, [2])
    assert list(series.buckets(series.start, series.end)) == [(100, [(2, 2)])]


@pytest.mark.parametrize("damage", [lambda b: b[:-3], lambda b: b[:9] + b"x" + b[10:], lambda _: b"", lambda _: "text"])
def test_a_damaged_series_is_refused(damage):
    series = LifetimeSeries(2, 10, 12)
    series.add(5, [1, 2])
    with pytest.raises(ValueError, match=r"decompressing|bytes-like"):
        LifetimeSeries(2, 10, 12).load(damage(series.encode()))
