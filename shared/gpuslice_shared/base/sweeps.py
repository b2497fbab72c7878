"""The tags that make a grant a job of a sweep."""

NAME_TAG = "sweep"  # The sweep's name.
SIZE_TAG = "sweep_size"  # The number of jobs that the sweep is to have.
