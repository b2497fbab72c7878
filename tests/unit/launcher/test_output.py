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
