"""The NVML worker: a child process, since a call can hang. It imports no pydantic, to stay small."""
