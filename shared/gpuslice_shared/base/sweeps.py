"""The tags that make a grant a job of a sweep."""

NAME_TAG = "sweep"  # The sweep's name.
SIZE_TAG = "sweep_size"  # The number of jobs that `gpuslice run` submitted. The placer does not rely on it.
