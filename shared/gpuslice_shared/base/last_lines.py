"""The last lines of a command's output, bounded in size and safe to show on a terminal."""

import re
from collections.abc import Sequence

MAX_LINES = 20
MAX_LINE_LENGTH = 300
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def last_lines(output: bytes) -> tuple[str, ...]:
    """Return the last lines that are not blank. Of a line that a progress bar has redrawn, the last state is kept."""
    text = _COLOUR.sub("", output.decode(errors="backslashreplace"))
    lines = (line.rstrip().rpartition("\r")[2].expandtabs() for line in text.split("\n"))
    return harmless([line for line in lines if line])


def harmless(lines: Sequence[str]) -> tuple[str, ...]:
    """Return the last `MAX_LINES` lines, each cut to length, with an escape for every character that does not print."""
    return tuple(_harmless_line(line) for line in lines[-MAX_LINES:])


def _harmless_line(line: str) -> str:
    start = line[: MAX_LINE_LENGTH + 1]
    text = "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in start)
    return text if len(text) <= MAX_LINE_LENGTH else f"{text[: MAX_LINE_LENGTH - 3]}..."
