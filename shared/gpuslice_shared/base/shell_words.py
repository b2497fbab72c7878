"""Splits text that people type or paste into words, as a shell would, but without expanding anything.

What a web page or a word processor has done to the text is undone where the meaning is certain, and is otherwise
refused by name. Straight quotes keep any character.
"""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from gpuslice_shared.base.errors import BadInput

# These are the contents of character classes.
_ODD_SPACES = r"\xa0\u1680\u2000-\u200a\u202f\u205f\u3000"
_INVISIBLE = r"\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff"
_BLANK = rf" \t{_ODD_SPACES}{_INVISIBLE}"
_BREAKS = r"\n\v\f\x85\u2028\u2029"
_CURLY_QUOTES = r"\u2018-\u201f\u2032\u2033\uff02\uff07"
_DASHES = r"\u2010-\u2015\u2212\ufe58\ufe63\uff0d"
_CONTROLS = r"\x01-\x08\x0e-\x1f\x7f-\x84\x86-\x9f"

# One piece of a word. Joiners, as in emoji and Persian, and an apostrophe between letters are ordinary text.
_PIECE = re.compile(
    rf"""(?P<plain>(?:
            [^'"\\{_BLANK}{_BREAKS}{_CURLY_QUOTES}{_DASHES}{_CONTROLS}]++
            | (?<=[^\x00-\x7f])[\u200c\u200d]
            | (?<=\w)\u2019(?=\w)
        )++)
        | (?P<single>'[^']*+')
        | (?P<double>"(?:[^"\\]|\\.)*+")
        | (?P<escaped>\\.)""",
    re.VERBOSE | re.DOTALL,
)
_BLANKS = re.compile(rf"[{_BLANK}]*+")
_LINE_END = re.compile(
    rf"(?P<backslash>\\(?:[{_BLANK}]++|(?!#)))?(?P<comment>#[^{_BREAKS}]*+)?(?:[{_BREAKS}]|\Z)",
)
_WORD_END = re.compile(rf"[{_INVISIBLE}]*+(?:[ \t{_ODD_SPACES}{_BREAKS}]|\\[{_BLANK}]*+(?:[{_BREAKS}]|\Z)|\Z)")
_SPACED_BACKSLASH = re.compile(rf"\\[{_BLANK}]")
_BACKSLASH_BEFORE_FLAG = re.compile(rf"\\[{_BLANK}]++(?:--?\w|#\s)")
_ODD_SPACE = re.compile(rf"[{_ODD_SPACES}]")
_CURLY_QUOTE = re.compile(rf"[{_CURLY_QUOTES}]")
_CURLY_JSON = re.compile(rf"\{{\s*+([{_CURLY_QUOTES}])")
_DASH = re.compile(rf"[{_DASHES}]")
_NO_WORDS = re.compile(rf"[{_BLANK}]*+(?:#|$)")
_CONTINUED = re.compile(rf"\\[{_BLANK}]*+(?:#|$)")
_LATER_ARGUMENT = re.compile(r"#\s*+\S++.*?\s(?:--?[A-Za-z]|\{\w+\})")


class BadLine(BadInput):
    """Text that cannot be split. `number` is that of the line at fault, counted from 1."""

    number = 1


class _Line(NamedTuple):
    """One line's words, and how the line ends."""

    start: int  # Its offset in the text.
    words: list[str]
    backslash: bool  # Whether a backslash follows its words.
    comment: str  # With its #, or empty.


def split_command(text: str) -> list[str]:
    """Return the words of one command. It may have several lines, with or without backslashes between them."""
    scanner = _Scanner(text, is_command=True)
    is_one_line = len(text.strip().splitlines()) == 1
    words = []
    for line in scanner.lines():
        if line.words and re.match(r"#\w", line.comment):
            raise BadInput(f"{line.comment.split()[0]!r} would begin a comment; quote it, or put a space after the #")
        # YAML's > joins the lines that are not indented further, so a comment on one may have swallowed the next.
        may_be_joined = not scanner.text.startswith((" ", "\t"), line.start)
        if line.comment and (is_one_line or (may_be_joined and _LATER_ARGUMENT.match(line.comment))):
            raise BadInput(
                f"the comment {line.comment[:40]!r} may hide arguments, since YAML joins lines unless they follow "
                "`|`; move it out of the command, or quote a # that is an argument"
            )
        words += line.words
    return words


def split_rows(text: str) -> Iterator[list[str]]:
    """Yield the words of each line that has any, together with those of the lines that it continues on."""
    scanner = _Scanner(text, is_command=False)
    row: list[str] = []
    dangling_at = None  # The offset of a line whose backslash no word has followed yet.
    for line in scanner.lines():
        if dangling_at is not None and not row and line.words:
            raise scanner.error(dangling_at, "its backslash continues on a line without arguments; take out either")
        row += line.words
        if line.words:
            dangling_at = line.start if line.backslash else None
        comment_continues = line.comment.rstrip().endswith(" \\")
        if line.words and comment_continues and not line.backslash:
            raise scanner.error(line.start, "a backslash in a comment continues nothing; put it before the #")
        # A line that is commented out with its backslash leaves the row open.
        if row and not (line.backslash or comment_continues):
            yield row
            row = []
    if row:
        yield row


def ends_row(line: str) -> bool:
    """Whether the line has words and is not continued. This is a quick estimate, which takes no notice of quotes."""
    return not (_NO_WORDS.match(line) or _CONTINUED.search(line))


class _Scanner:
    """A reader of words, line by line. In a command, quotes may span lines, and YAML may have joined the lines."""

    def __init__(self, text: str, *, is_command: bool) -> None:
        self.text = text.replace("\r\n", "\n").replace("\r", "\n")
        self._is_command = is_command
        self._at = 0
        self._has_odd_spaces = False  # Whether one has stood between the words of this line.

    def error(self, at: int, message: str) -> BadLine:
        """Return the error for the line that holds the offset."""
        error = BadLine(message)
        error.number = 1 + self.text.count("\n", 0, at)
        return error

    def lines(self) -> Iterator[_Line]:
        while self._at < len(self.text):
            yield self._line()

    def _line(self) -> _Line:
        text, start = self.text, self._at
        words = []
        word_end = None
        self._has_odd_spaces = False
        while True:
            blanks = _BLANKS.match(text, self._at)
            assert blanks
            self._has_odd_spaces |= bool(_ODD_SPACE.search(blanks[0]))
            self._at = blanks.end()
            if end := _LINE_END.match(text, self._at):
                break
            if not _SPACED_BACKSLASH.match(text, self._at):
                words.append(self._word())
                word_end = self._at
            elif self._is_command:
                self._at += 1  # It continued a line, and YAML has made a space of the line break.
            else:
                raise self.error(self._at, "a backslash stands in the middle of the line; take it out, or quote it")
        # A shell would make one word of the two lines' ends, which is seldom meant.
        if end["backslash"] and word_end == self._at and text[end.end() : end.end() + 1].strip():
            raise self.error(self._at, "a backslash joins two lines within a word; put a space before it, or quote it")
        self._at = end.end()
        return _Line(start, words, bool(end["backslash"]), end["comment"] or "")

    def _word(self) -> str:
        text = self.text
        if text.startswith(("`#", "```"), self._at):
            raise self.error(self._at, "a comment or a Markdown fence in backticks is not understood; take it out")
        pieces = []
        while True:
            if _BACKSLASH_BEFORE_FLAG.match(text, self._at):
                raise self.error(self._at, "a backslash joins a word to what follows; put a space before it")
            piece = _PIECE.match(text, self._at)
            if not piece:
                raise self.error(self._at, self._problem())
            if piece.lastgroup in ("single", "double"):
                pieces.append(self._unquote(piece[0]))
            else:
                pieces.append(piece[0].removeprefix("\\"))
            self._at = piece.end()
            if _WORD_END.match(text, self._at):
                return "".join(pieces)

    def _unquote(self, quoted: str) -> str:
        inside = quoted[1:-1]
        if "\n" in inside and not self._is_command:
            raise self.error(self._at, self._problem())
        if curly := _CURLY_JSON.search(inside):
            raise self.error(self._at, f"its JSON has a curly quote, {_named(curly[1])}; type a straight one")
        if self._has_odd_spaces and (space := _ODD_SPACE.search(inside)):
            message = f"it has {_named(space[0])} both between words and within quotes; type plain spaces"
            raise self.error(self._at, message)
        if self._is_command:
            # A script for `sh -c` has its continued lines joined by YAML too.
            inside = re.sub(r"(?<=\s)\\\s", " ", inside)
        if quoted[0] == "'":
            return inside
        return re.sub(r'\\(?:(["\\])|\n)', r"\1", inside)

    def _problem(self) -> str:
        """Return why no word can go on with the present character."""
        character = self.text[self._at]
        if character in "'\"":
            curly = _CURLY_QUOTE.search(self.text[self._at :].partition("\n")[0])
            hint = f"; a curly quote, {_named(curly[0])}, does not count" if curly else ""
            return f"{'No' if self._is_command else 'no'} closing quotation{hint}"
        if _CURLY_QUOTE.match(character):
            kind, fix = "a curly quote", "type a straight one"
        elif _DASH.match(character):
            kind, fix = "a typographic dash", "type - or --"
        else:
            kind, fix = "an invisible character", "take it out"
        return f"it has {kind}, {_named(character)}; {fix}, or put the word in straight quotes if it is meant"


def _named(character: str) -> str:
    return f"U+{ord(character):04X} {unicodedata.name(character, 'control').lower()}"
