"""The values that `gpuslice run` does not need. Import them from `_models`, which loads them on demand."""

from gpuslice._fleet_models.access import *  # noqa: F403
from gpuslice._fleet_models.hosts import *  # noqa: F403
from gpuslice._fleet_models.jobs import *  # noqa: F403
from gpuslice._fleet_models.overview import *  # noqa: F403
from gpuslice._fleet_models.queues import *  # noqa: F403
from gpuslice._fleet_models.reports import *  # noqa: F403
from gpuslice._fleet_models.schedule import *  # noqa: F403
from gpuslice._fleet_models.services import *  # noqa: F403
