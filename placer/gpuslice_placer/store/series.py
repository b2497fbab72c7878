"""Time series of bounded size, and the form in which they are stored."""

import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

_HEADER = struct.Struct("<qqH")  # The start, the step and the number of metrics.
_CELL = struct.Struct("<Hff")  # One metric in one bucket: the number of samples, their mean and their peak.
_MAX_COUNT = 2**16 - 1  # Further samples all weigh as much as this one, so the mean stays close.


class Summary(NamedTuple):
    """The samples of one metric in one bucket. Both figures are None if it has none."""

    mean: float | None
    peak: float | None


class Series:
    """A few metrics in consecutive buckets of `step` seconds, each with the mean and the peak of its samples.

    The cells are packed into one array of bytes, since the placer holds a series for every running grant. A subclass
    says how it makes room when its `max_buckets` are used up.
    """

    __slots__ = ("_cells", "_max_buckets", "_row_size", "start", "step")

    def __init__(self, metrics: int, step: int, max_buckets: int) -> None:
        self.start = 0  # When the first bucket begins. It is a multiple of `step`.
        self.step = step
        self._max_buckets = max_buckets
        self._row_size = metrics * _CELL.size
        self._cells = bytearray()

    def __len__(self) -> int:
        return len(self._cells) // self._row_size

    @property
    def end(self) -> int:
        """When the last bucket ends."""
        return self.start + len(self) * self.step

    def add(self, at: float, values: Sequence[float | None]) -> None:
        """Add a sample of each metric. None means that the metric is unknown at that time."""
        offset = self._bucket_for(at) * self._row_size
        for value in values:
            if value is not None:
                self._merge(offset, 1, value, value)
            offset += _CELL.size

    def raise_peak(self, metric: int, peak: float) -> None:
        """Count a peak that fell between two samples, in the last bucket that has a sample of the metric."""
        for offset in reversed(range(metric * _CELL.size, len(self._cells), self._row_size)):
            count, mean, old_peak = _CELL.unpack_from(self._cells, offset)
            if count:
                _CELL.pack_into(self._cells, offset, count, mean, max(old_peak, peak))
                return

    def peak(self, metric: int) -> float:
        """Return the metric's highest value, or 0 if it has none."""
        offsets = range(metric * _CELL.size, len(self._cells), self._row_size)
        return max((_CELL.unpack_from(self._cells, offset)[2] for offset in offsets), default=0)

    def buckets(self, since: int, until: int) -> Iterator[tuple[int, list[Summary]]]:
        """Yield the start and the metrics of every bucket in a period, even an empty one. `since` starts a bucket."""
        for at in range(since, until, self.step):
            offset = (at - self.start) // self.step * self._row_size
            row = self._cells[offset : offset + self._row_size] if self.start <= at < self.end else None
            cells = _CELL.iter_unpack(row or bytes(self._row_size))
            yield at, [Summary(mean, peak) if count else Summary(None, None) for count, mean, peak in cells]

    def encode(self) -> bytes:
        """Return the stored form. zlib shrinks the gaps, and its checksum reveals a damaged row."""
        return zlib.compress(_HEADER.pack(self.start, self.step, self._row_size // _CELL.size) + self._cells, 1)

    def load(self, stored: bytes) -> Self:
        """Take the buckets of a stored form, and return the series. Raise `ValueError` if that form is damaged."""
        try:
            data = zlib.decompress(stored)
            start, step, metrics = _HEADER.unpack_from(data)
        except (zlib.error, struct.error, TypeError) as error:
            raise ValueError(error) from None
        if metrics * _CELL.size != self._row_size:
            raise ValueError(f"it has {metrics} metrics")
        self.start, self.step, self._cells = start, step, bytearray(data[_HEADER.size :])
        return self

    def _bucket_for(self, at: float) -> int:
        """Return the index of the bucket for a time, after adding it if need be."""
        if at < self.start:  # The clock has been set back, so the times that the series holds were wrong.
            self._cells.clear()
        while self._cells and at >= self.start + self._max_buckets * self.step:
            self._make_room(at)
        if not self._cells:
            self.start = int(at // self.step) * self.step
        index = int(at - self.start) // self.step
        if (missing := (index + 1) * self._row_size - len(self._cells)) > 0:
            self._cells = self._cells + bytes(missing)  # Growing in place would reserve an eighth more.
        return index

    def _make_room(self, at: float) -> None:
        raise NotImplementedError

    def _merge(self, offset: int, count: int, mean: float, peak: float) -> None:
        """Add a summary of `count` samples to a cell."""
        old_count, old_mean, old_peak = _CELL.unpack_from(self._cells, offset)
        total = old_count + count
        mean = old_mean + (mean - old_mean) * count / total
        _CELL.pack_into(self._cells, offset, min(total, _MAX_COUNT), mean, max(peak, old_peak))


class RecentSeries(Series):
    """A series of the recent past, which drops its oldest buckets."""

    __slots__ = ()

    def _make_room(self, at: float) -> None:
        dropped = int(at - self.start) // self.step + 1 - self._max_buckets
        del self._cells[: dropped * self._row_size]
        self.start += dropped * self.step


class LifetimeSeries(Series):
    """A series from its first sample on, which doubles its step and joins its buckets in pairs."""

    __slots__ = ()

    def _make_room(self, at: float) -> None:
        old_cells = self._cells
        lead = self.start // self.step % 2  # It is 1 if the first bucket is the second of its pair.
        self._cells = bytearray((lead + len(self) + 1) // 2 * self._row_size)
        self.start -= lead * self.step
        self.step *= 2
        metrics = self._row_size // _CELL.size
        for number, (count, mean, peak) in enumerate(_CELL.iter_unpack(old_cells)):
            if count:
                bucket, metric = divmod(number, metrics)
                self._merge((lead + bucket) // 2 * self._row_size + metric * _CELL.size, count, mean, peak)
