"""The index of the candidates on each GPU."""

from collections.abc import Iterable

import numpy as np

from gpuslice_placer.engine.admission.columns import ColumnTable, column
from gpuslice_placer.engine.cluster.host_index import Array


class GpuHolders(ColumnTable):
    """Pairs of a GPU and a row of the `CandidateIndex` that holds some of it. A GPU is given by its number."""

    _gpu = column(np.int64)  # It is -1 in a spare pair.
    _candidate = column(np.int64)

    def __init__(self) -> None:
        self._reset_columns()
        self._pairs: dict[int, list[int]] = {}  # By the candidate's row.
        self._spare: list[int] = []

    def add(self, candidate: int, gpus: Iterable[int]) -> None:
        """Note the GPUs that the candidate in this row holds."""
        self._pairs[candidate] = []
        for gpu in gpus:
            if not self._spare:
                self._spare.append(len(self._gpu))
                self._resize(len(self._gpu) + 1)
            pair = self._spare.pop()
            self._gpu[pair], self._candidate[pair] = gpu, candidate
            self._pairs[candidate].append(pair)

    def remove(self, candidate: int) -> None:
        """Drop the pairs of the candidate in this row."""
        for pair in self._pairs.pop(candidate):
            self._gpu[pair] = -1
            self._spare.append(pair)

    def on(self, gpus: Array) -> tuple[Array, Array]:
        """Return every candidate on any of these GPUs, as two parallel arrays: positions in `gpus`, and rows."""
        # The last element stays False. A spare pair's -1 indexes it.
        wanted = np.zeros(max(self._gpu.max(initial=0), gpus.max()) + 2, bool)
        wanted[gpus] = True
        pairs = np.flatnonzero(wanted.take(self._gpu))
        # Once sorted by GPU, the pairs of each of `gpus` are the `counts` consecutive ones from `first`.
        pairs = pairs.take(self._gpu.take(pairs).argsort())
        held = self._gpu.take(pairs)
        first = held.searchsorted(gpus)
        counts = held.searchsorted(gpus, "right") - first
        positions = np.arange(len(gpus)).repeat(counts)
        nth = np.arange(len(positions)) - (counts.cumsum() - counts).repeat(counts)
        return positions, self._candidate.take(pairs.take(first.repeat(counts) + nth))
