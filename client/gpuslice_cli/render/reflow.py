"""Lines and tables that rearrange themselves to fit a narrow terminal, so that nothing is cut off at its edge."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.padding import Padding
from rich.text import Text

from gpuslice_cli.render.fleet import make_table

_READABLE_WIDTH = 24  # Text that must wrap is still easy to read in a column this wide.
_COLUMN_GAP = 2


@dataclass
class Phrases:
    """A line that breaks between its phrases where it can. What does not fit goes on below, indented."""

    phrases: Sequence[Text]
    gap: str = " "
    indent: int = 0

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = [self.phrases[0]]
        for phrase in self.phrases[1:]:
            joined = Text.assemble(lines[-1], self.gap, phrase)
            if joined.cell_len <= options.max_width - (self.indent if len(lines) > 1 else 0):
                lines[-1] = joined
            else:
                lines.append(phrase)
        yield lines[0]
        for line in lines[1:]:
            yield Padding.indent(line, self.indent)


@dataclass
class TableOrCards:
    """A table. Where its columns would be too narrow to read, each row becomes a few lines under its first cell."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        widths = [max(map(cell_len, column)) for column in zip(self.headers, *self.rows, strict=True)]
        if sum(min(width, _READABLE_WIDTH) + _COLUMN_GAP for width in widths) - _COLUMN_GAP <= options.max_width:
            yield make_table(self.headers, self.rows)
            return
        for title, *cells in self.rows:
            yield Text(title, "bold")
            fields = [Text(f"{header}: {cell}") for header, cell in zip(self.headers[1:], cells, strict=True) if cell]
            if fields:
                yield Padding.indent(Phrases(fields, gap="  "), 2)
