"""Exponential back-off."""


def backoff_s(failures: int, first: float, longest: float) -> float:
    """Return the pause after so many failures in a row: `first` after one, and twice as long after each further one."""
    doublings = min(max(0, failures - 1), 64)  # More would overflow a float in the end, and cannot matter.
    return min(longest, first * 2.0**doublings)
