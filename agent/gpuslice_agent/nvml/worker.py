"""Answers one JSON line with another, until its input closes."""

import json
import signal
import sys
from collections.abc import Callable
from typing import Any

import pynvml as nv

from gpuslice_agent.nvml import changes, discovery, sampling, session, topology

_CALLS: tuple[Callable[..., Any], ...] = (
    discovery.system,
    discovery.describe,
    topology.links,
    sampling.sample,
    changes.set_compute_mode,
    changes.set_mig_mode,
    changes.create,
    changes.destroy,
)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the agent's to handle
    calls = {call.__name__: call for call in _CALLS}
    for line in sys.stdin:
        name, *args = json.loads(line)
        try:
            session.start()
            answer = {"result": calls[name](*args)}
        except (nv.NVMLError, session.Declined) as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
