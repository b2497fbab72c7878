"""Helpers for tables that keep each column in an array, and grow a row at a time."""

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

import numpy as np

from gpuslice_placer.engine.cluster.host_index import Array

K = TypeVar("K", bound=Hashable)


class Numbered(dict[K, int], Generic[K]):
    """A dict that gives each new key the next number, from 0, so that an array can hold the keys as integers."""

    def __missing__(self, key: K) -> int:
        number = len(self)
        self[key] = number
        return number


def column(dtype: type, *, fields: int | None = None) -> Array:
    """Declare a column of a `ColumnTable`. With `fields`, it is a block of shape (fields, rows)."""
    return np.zeros(0 if fields is None else (fields, 0), dtype)


class ColumnTable:
    """Base of a class whose columns are declared as class attributes, as in `priority = column(np.int64)`.

    On an instance, each such attribute is an array with one element for each row. It is a view of a larger array, so
    adding a row seldom copies anything. `_resize` replaces the views, so a caller must not keep them across it.
    """

    def _reset_columns(self) -> None:
        """Make the table empty. A subclass calls this first."""
        self._storage = {name: value for name, value in vars(type(self)).items() if isinstance(value, np.ndarray)}
        self._capacity = 0
        self._resize(0)

    def _resize(self, rows: int) -> None:
        """Grow every column to this many rows. New rows hold zeros."""
        while self._capacity < rows:
            self._storage = {name: doubled(array) for name, array in self._storage.items()}
            self._capacity = next(iter(self._storage.values())).shape[-1]
        for name, array in self._storage.items():
            setattr(self, name, array[..., :rows])


def precedes(keys: Sequence[Array], other_keys: Sequence[Array]) -> Array:
    """Mark the rows whose keys sort before the other keys. The first key that differs decides, as in tuples."""
    before = np.zeros(len(keys[0]), bool)
    for key, other in zip(reversed(keys), reversed(other_keys), strict=True):
        before = np.where(key == other, before, key < other)
    return before


def doubled(array: Array) -> Array:
    """Return the array with its last axis padded with zeros to twice its length, and by at least 16."""
    padding = np.zeros((*array.shape[:-1], max(16, array.shape[-1])), array.dtype)
    return np.concatenate((array, padding), -1)
