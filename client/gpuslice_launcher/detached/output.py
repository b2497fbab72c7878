"""A detached command's output: copied to its log, and searched at the end for a failed allocation of GPU memory.

Where the hardware, the driver, MPS or a framework enforces a limit, nothing is killed, so the agent sees nothing. The
program's last words are the only sign that it has run out of memory.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

from gpuslice_launcher.process.pipes import copying

# A launcher such as torchrun prints a few dozen lines of its own after its worker's error.
_LAST_LINES = 60
_LAST_BYTES = 2**16
_OUT_OF_MEMORY = re.compile(
    # CUDA's driver, runtime and libraries, and NCCL.
    rb"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|CU(BLAS|DNN)_STATUS_ALLOC_FAILED"
    rb"|Cuda failure 2 'out of memory'"
    # PyTorch.
    rb"|CUDA out of memory|CUDA (driver )?error: out of memory|cuda runtime error \(2\) : out of memory"
    # CuPy and TensorFlow.
    rb"|cupy\.cuda\.memory\.OutOfMemoryError|OOM when allocating tensor|failed to allocate memory \[Op:"
    # JAX. gRPC and cloud services give this status for their quotas too, so it does not count by itself.
    rb"|(RESOURCE_EXHAUSTED|Resource exhausted): .{0,200}([Oo]ut of memory|[Ff]ailed to allocate)"
)


class Output:
    """While it is entered, passes all that arrives on the pipe `source` to `write`, and keeps the end of it."""

    def __init__(self, source: int, write: Callable[[bytes], object]) -> None:
        self._source = source
        self._write = write
        self._copying = ExitStack()
        self._tail = b""

    def __enter__(self) -> Self:
        self._start_copying()
        return self

    def __exit__(self, *_: object) -> None:
        self._copying.close()

    def tells_of_out_of_memory(self) -> bool:
        """Whether the last lines that have been written to the pipe say that GPU memory could not be allocated."""
        self._copying.close()  # This copies what is still in the pipe.
        last_lines = self._tail.rstrip().split(b"\n")[-_LAST_LINES:]
        self._start_copying()
        return any(_OUT_OF_MEMORY.search(line) for line in last_lines)

    def _start_copying(self) -> None:
        self._copying.enter_context(copying(self._source, self._take))

    def _take(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_LAST_BYTES:]
        self._write(data)
