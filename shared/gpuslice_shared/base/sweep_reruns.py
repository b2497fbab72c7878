"""The tags with which a job that is run again takes the place of its earlier run in its sweep's counts.

Without them, a sweep would succeed as soon as one of its failed jobs had been run again with success.
"""

import re
from collections.abc import Mapping

from gpuslice_shared.base.states import RESULTS

EARLIER_TAG = "sweep_earlier"  # The counts of the sweep's ended jobs at the submission, as in `failed=2,succeeded=9`.
REPLACES_TAG = "sweep_replaces"  # The result of the run that this job replaces.
_COUNT = re.compile(r"([a-z_]+)=([1-9][0-9]{0,8})")


def format_counts(counts: Mapping[str, int]) -> str:
    """Return counts by result as the value of `EARLIER_TAG`."""
    return ",".join(f"{result}={count}" for result, count in sorted(counts.items()))


def earlier_counts(tags: Mapping[str, str]) -> dict[str, int]:
    """Return the counts by result in a job's `EARLIER_TAG`. Anyone can set a tag, so other text is ignored."""
    matches = map(_COUNT.fullmatch, tags.get(EARLIER_TAG, "").split(","))
    return {match[1]: int(match[2]) for match in matches if match and match[1] in RESULTS}


def without_replaced(counts: Mapping[str, int], tags: Mapping[str, str]) -> dict[str, int]:
    """Return the counts by result, less the run that a job with these tags replaces."""
    left = {result: count - (result == tags.get(REPLACES_TAG)) for result, count in counts.items()}
    return {result: count for result, count in left.items() if count}
