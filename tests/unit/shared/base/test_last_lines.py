"""The end of a command's output, as it is shown to people."""

import pytest

from gpuslice_shared.base.last_lines import MAX_LINE_LENGTH, MAX_LINES, harmless, last_lines


@pytest.mark.parametrize(
    ("output", "lines"),
    [
        (b"", ()),
        (b"a\r\n\n  b\tc", ("a", "  b     c")),
        (b"10%\r50%\r100%\r\n", ("100%",)),
        (b"\x1b[1;31mError\x1b[0m\n", ("Error",)),
        (b"\x1b]0;title\x07\x00\xff", (r"\x1b]0;title\x07\x00\xff",)),
        ("é 模型\u202e\x9b".encode(), (r"é 模型\u202e\x9b",)),
    ],
)
def test_lines_read_as_on_a_terminal_but_cannot_control_one(output, lines):
    assert last_lines(output) == lines == harmless(lines)


def test_the_count_and_the_length_of_lines_are_bounded():
    lines = harmless([f"{number}\n" + "\x07" * 5000 for number in range(100)])
    assert len(lines) == MAX_LINES and lines[-1].startswith(r"99\n\x07")
    assert {len(line) for line in lines} == {MAX_LINE_LENGTH} and harmless(lines) == lines
