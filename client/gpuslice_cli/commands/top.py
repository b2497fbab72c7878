"""The `top` command: the dashboard in a terminal.

This file handles keys and paging. `top_feed.py` fetches the pages, and `render/top_screens.py` draws the views.
"""

import os
import re
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.segment import Segment, SegmentLines
from rich.text import Text

from gpuslice._models import Overview
from gpuslice._sync import Client
from gpuslice_cli import options
from gpuslice_cli.commands.top_feed import Choice, Feed
from gpuslice_cli.render.fleet import terminal
from gpuslice_cli.render.reflow import Phrases
from gpuslice_cli.render.text import print_json
from gpuslice_cli.render.top_screens import VIEWS, Renderables, summary, warning_lines
from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.units import parse_duration
from gpuslice_shared.spec.request import Request

_HOSTS_PER_PAGE = 8
_ROWS_PER_PAGE = 40
_MAX_PAGE_SIZE = 200
_MAX_FILTER_LENGTH = 256
_MIN_INTERVAL_S = 0.1

# One key is either an escape sequence, as the arrow and page keys send, or a single character.
_KEY = re.compile(r"\x1b[\[O][0-9;]*[A-Za-z~]|.", re.DOTALL)
_ESCAPE = "\x1b"
_ENTER = ("\n", "\r")
_BACKSPACE = ("\x7f", "\b")
# The down and up arrows scroll by a line. Each has two encodings, depending on the terminal's mode.
_SCROLL_KEYS = {"j": 1, "\x1b[B": 1, "\x1bOB": 1, "k": -1, "\x1b[A": -1, "\x1bOA": -1}
# The escape sequences here are those of Page Down and Page Up.
_PAGE_KEYS = {"n": 1, " ": 1, "\x1b[6~": 1, "p": -1, "\x1b[5~": -1}
_VIEW_KEYS = {str(number): name for number, name in enumerate(VIEWS, 1)}


@dataclass
class _Screen:
    """What the user has chosen to see. The placer sends one page of items, and the screen scrolls within that page."""

    view: str
    filter: str
    offset: int = 0  # The index of the page's first item, among those that match the filter.
    first_line: int = 0  # The first of the page's lines that is shown.
    editing_filter: bool = False
    fits: str | None = None  # Only hosts with room for this size are shown.
    idle: bool = False  # Only hosts with an idle grant are shown.
    typed_size: str | None = None  # The next `fits`, while the user types it.
    paused: bool = False  # Nothing is redrawn, since that would end a selection in the terminal.

    @property
    def page_size(self) -> int:
        return _HOSTS_PER_PAGE if VIEWS[self.view].part in ("hosts", "plan") else _ROWS_PER_PAGE

    @property
    def choice(self) -> Choice:
        """All that decides which page is fetched."""
        return self.view, self.filter, self.offset, self.fits, self.idle

    def handle_key(self, key: str, matching: int) -> bool:
        """Apply a key, given the count of items that match the filter. Return False if the key means quit."""
        was_paused, self.paused = self.paused, False
        if self.editing_filter:
            self._edit_filter(key)
        elif self.typed_size is not None:
            self._edit_size(key, self.typed_size)
        elif key in _SCROLL_KEYS:
            self.first_line = max(0, self.first_line + _SCROLL_KEYS[key])
        elif key in _PAGE_KEYS:
            offset = max(0, self.offset + _PAGE_KEYS[key] * self.page_size)
            if offset < matching:
                self._go_to(offset)
        elif key in _VIEW_KEYS:
            self.view = _VIEW_KEYS[key]
            self._go_to(0)
        elif key == "/":
            self.editing_filter = True
        elif key == "f" and self.view == "gpus":
            self.typed_size = ""
        elif key == "i" and self.view == "gpus":
            self.idle = not self.idle
            self._go_to(0)
        elif key == "z":
            self.paused = not was_paused
        elif key == "q":
            return False
        return True

    def _edit_filter(self, key: str) -> None:
        self._go_to(0)
        if key == _ESCAPE:
            self.filter = ""
        elif key in _BACKSPACE:
            self.filter = self.filter[:-1]
        else:
            typed = "" if key in _ENTER or key.startswith(_ESCAPE) else _as_filter(key)
            self.filter = (self.filter + typed)[:_MAX_FILTER_LENGTH]
        if key == _ESCAPE or key in _ENTER:
            self.editing_filter = False

    def _edit_size(self, key: str, typed: str) -> None:
        """Apply a key to the size. Enter accepts only a valid size, or none."""
        if key == _ESCAPE or (key in _ENTER and not _size_problem(typed)):
            self.fits = None if key == _ESCAPE else typed or None
            self.typed_size = None
            self._go_to(0)
        elif key in _BACKSPACE:
            self.typed_size = typed[:-1]
        elif key.isprintable():
            self.typed_size = (typed + key)[:_MAX_FILTER_LENGTH]

    def fetch(self, client: Client, offset: int, limit: int, *, fold_sweeps: bool = True) -> Overview:
        """Return one page of what the user has chosen."""
        fits, idle = (self.fits, self.idle) if self.view == "gpus" else (None, False)
        part = VIEWS[self.view].part
        return client.overview(
            part, filter=self.filter, offset=offset, limit=limit, fits=fits, idle=idle, fold_sweeps=fold_sweeps
        )

    def body(self, page: Overview) -> Renderables:
        """Yield the page's items, or a sentence on why there are none."""
        if page.matching:
            yield from VIEWS[self.view].render(page)
        elif self.view == "gpus" and (self.fits or self.idle):
            wanted = filter(None, [f"room for {self.fits}" if self.fits else "", "an idle grant" if self.idle else ""])
            yield Text(f"No {'matching ' if self.filter else ''}host has {' and '.join(wanted)}.")
        elif self.filter:
            yield Text("Nothing matches the filter.")
        else:
            yield Text(VIEWS[self.view].empty_message)

    def _go_to(self, offset: int) -> None:
        self.offset = offset
        self.first_line = 0

    def render(self, console: Console, feed: Feed) -> list[list[Segment]]:
        """Return the whole screen's lines: the header with any warnings, and as many of the page's lines as fit."""
        tabs = [Text(f" {key} {name} ", "reverse" if name == self.view else "") for key, name in _VIEW_KEYS.items()]
        header: list[RenderableType] = [summary(feed.page.totals), Phrases(tabs, gap=""), self._key_help(feed)]
        header += warning_lines(feed.page)
        received = time.strftime("%H:%M:%S", time.localtime(feed.received_at))
        if feed.problem:
            header.append(Text(f"{feed.problem} The figures are from {received}, and may be out of date.", "bold red"))
        if self.paused:
            header.append(Text(f"Paused with the figures of {received}. Press any key to go on.", "reverse"))
        any_height = console.options.update(height=None)
        header_lines = console.render_lines(Group(*header), any_height)
        if not self._can_show(feed):
            instead = "This cannot be shown until the placer answers." if feed.problem else "Loading..."
            return header_lines + console.render_lines(Text(instead), any_height)

        lines = console.render_lines(Group(*self.body(feed.page)), any_height)
        height = max(1, console.height - len(header_lines))
        self.first_line = min(self.first_line, max(0, len(lines) - height))
        return header_lines + lines[self.first_line : self.first_line + height]

    def _can_show(self, feed: Feed) -> bool:
        """Whether the feed's page is the chosen one, or is of the same view and about to be replaced by it."""
        return feed.choice == self.choice or (feed.choice[0] == self.view and not feed.problem)

    def _key_help(self, feed: Feed) -> Phrases:
        """Return the line that gives the page's position, the keys and the filter."""
        if self.typed_size is not None:
            question = f"Where would this fit: {self.typed_size}_"
            return Phrases([Text(question), Text(_size_problem(self.typed_size) or "Enter: ask")], gap="  ")
        page = feed.page
        phrases = ["n, p: page", "arrows: scroll", "z: pause", "q: quit"]
        if page.matching and self._can_show(feed):
            last = min(page.matching, page.offset + self.page_size)
            phrases.insert(0, f"{page.offset + 1} to {last} of {page.matching:,}")
        if self.view == "gpus":
            phrases.append(f"f: fits {self.fits}" if self.fits else "f: fit")
            phrases.append("i: idle only" if self.idle else "i: idle")
        phrases.append(f"/{self.filter}_" if self.editing_filter else f"/{self.filter or ': filter'}")
        return Phrases([Text(phrase) for phrase in phrases], gap="  ")


def _as_filter(text: str) -> str:
    """Return pasted text as a filter: a tab or a line's end separates words, and invisible characters are dropped."""
    return "".join(" " if each.isspace() else each for each in text if each.isspace() or each.isprintable())


def _size_problem(typed: str) -> str | None:
    """Return why the placer would refuse the text as a size. An empty text asks nothing, and is in order."""
    try:
        Request.parse({"memory": typed or None})
    except BadInput as error:
        return str(error).removeprefix("memory: ")
    return None


@click.command()
@click.argument("view", type=click.Choice(list(VIEWS), case_sensitive=False), default="gpus")
@click.option("--filter", "words", default="", metavar="WORDS", help="Hosts, models, users, grants or tags to show.")
@click.option("--fits", metavar="SIZE", help="Show the GPUs on which this much memory would fit now.")
@click.option("--idle", is_flag=True, help="Show only the hosts that have an idle grant.")
@click.option("--interval", type=parse_duration, default="2s", show_default=True, metavar="DURATION")
@click.option("--once", is_flag=True, help="Print every page once, as it does without a terminal.")
@options.as_json
def top(view: str, words: str, fits: str | None, idle: bool, interval: float, once: bool, as_json: bool) -> None:
    """Watch what is granted and what is really used."""
    if (fits or idle) and view != "gpus":
        raise click.UsageError("--fits and --idle are for the view gpus")
    screen = _Screen(view, _as_filter(words), fits=fits, idle=idle)
    if not (once or as_json) and sys.stdin.isatty() and sys.stdout.isatty():
        _run_interactively(screen, max(_MIN_INTERVAL_S, interval))
        return
    fold_sweeps = not as_json  # A program gets every waiter.
    with Client() as client:
        pages = [screen.fetch(client, 0, _MAX_PAGE_SIZE, fold_sweeps=fold_sweeps)]
        for offset in range(_MAX_PAGE_SIZE, pages[0].matching, _MAX_PAGE_SIZE):
            pages.append(screen.fetch(client, offset, _MAX_PAGE_SIZE, fold_sweeps=fold_sweeps))
    if as_json:
        print_json({"pages": pages})
        return
    body = [renderable for page in pages for renderable in screen.body(page)]
    terminal().print(Group(summary(pages[0].totals), *warning_lines(pages[0]), *body))


def _run_interactively(screen: _Screen, interval: float) -> None:
    """Take over the terminal, and show the chosen page, fetched anew after each `interval`, until the user quits."""
    # SIGTERM now raises KeyboardInterrupt, as Ctrl-C does, so that the terminal's settings are restored.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Client(patience=0) as client:
        feed = Feed(_fetch_page(client, screen), screen.choice, interval)
        # The client is closed before the feed, which would otherwise wait for a call to a hung placer.
        with closing(feed), closing(client), _unbuffered_keys():
            _follow(screen, feed, client)


def _follow(screen: _Screen, feed: Feed, client: Client) -> None:
    """Redraw the screen whenever a key or a page changes it, until the user quits."""
    drawn = None
    with Live(console=terminal(), screen=True, auto_refresh=False) as live:
        while True:
            timeout = None
            if not screen.paused:
                # The call's thread gets a copy of the screen, which the keys go on changing.
                timeout = feed.advance(screen.choice, partial(_fetch_page, client, replace(screen)))
            if feed.choice == screen.choice:
                screen.offset = feed.page.offset  # The placer moves an offset that is past the end.
            lines = screen.render(live.console, feed)
            if lines != drawn:
                live.update(SegmentLines(lines, new_lines=True), refresh=True)
                drawn = lines
            ready = select.select([sys.stdin] if screen.paused else [sys.stdin, feed], [], [], timeout)[0]
            if sys.stdin in ready and not _handle_input(screen, feed.page):
                return


def _fetch_page(client: Client, screen: _Screen) -> Overview:
    return screen.fetch(client, screen.offset, screen.page_size)


def _handle_input(screen: _Screen, page: Overview) -> bool:
    """Read the keys that are waiting, and apply them. Return False if the user quits, or the input has ended."""
    keys = _KEY.findall(os.read(sys.stdin.fileno(), 4096).decode(errors="ignore"))
    return bool(keys) and all(screen.handle_key(key, page.matching) for key in keys)


@contextmanager
def _unbuffered_keys() -> Iterator[None]:
    """Have the terminal deliver each key at once, without echo, until the block ends."""
    settings = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, settings)
