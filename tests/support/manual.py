"""Reads the commands that the README and the docs show, so that tests can run them."""

import re
import textwrap

from testkit.paths import REPOSITORY

ROOT = REPOSITORY
PAGES = {path.stem: path for path in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")))}
PAGES |= {f"howto/{path.stem}": path for path in sorted(ROOT.glob("docs/howto/*.md"))}


def blocks(page, language="sh"):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(text) for text in found]


def block(page, words):
    (text,) = (text for text in blocks(page) if words in text)
    return text


def stand_ins(folder, **scripts):
    """Write scripts that stand in for programs, and return their folder, for a PATH."""
    folder.mkdir(exist_ok=True)
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    return folder
