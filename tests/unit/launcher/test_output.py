"""What the end of a detached command's output says of its memory."""

import os

import pytest

from gpuslice_launcher.detached.output import Output

TORCH = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TORCH, True),
        (TORCH + "  a line of torchrun's summary\n" * 40, True),
        ("RuntimeError: CUDA error: out of memory", True),
        ("XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8589934592 bytes.\n", True),
        ("ResourceExhaustedError: OOM when allocating tensor with shape[64,512] and type float\n", True),
        ("RuntimeError: CUDA driver error: out of memory", True),
        ("RuntimeError: cuda runtime error (2) : out of memory at THCStorage.cu:58", True),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("Could not create cudnn handle: CUDNN_STATUS_ALLOC_FAILED", True),
        ("ncclUnhandledCudaError: Call to CUDA function failed.\nCuda failure 2 'out of memory'", True),
        ("RuntimeError: Resource exhausted: Out of memory while trying to allocate 4096 bytes", True),
        ("ResourceExhaustedError: failed to allocate memory [Op:Mul]", True),
        ("cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 4,096 bytes", True),
        ("CUDARuntimeError: cudaErrorMemoryAllocation: out of memory", True),
        ("CUDADriverError: CUDA_ERROR_OUT_OF_MEMORY: out of memory", True),
        ("Resource exhausted: Too many open files\n", False),
        (TORCH + "step\n" * 100 + "KeyError: 'loss'\n", False),
        ("RESOURCE_EXHAUSTED: Quota exceeded\n", False),
        ("", False),
    ],
)
def test_only_the_last_lines_count_and_no_output_is_lost(text, expected):
    reader, writer = os.pipe()
    copied = []
    with Output(reader, copied.append) as output:
        os.write(writer, text.encode())
        assert output.tells_of_out_of_memory() == expected
        os.write(writer, b"later")
    os.close(reader)
    os.close(writer)
    assert b"".join(copied).decode() == text + "later"
