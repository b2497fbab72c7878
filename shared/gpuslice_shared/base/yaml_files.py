"""Reads and writes YAML, with errors that name the line and the likely fix.

This module does not import pydantic, because every `gpuslice run` reads client.yaml.
"""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import ReusedAnchorWarning, YAMLError

from gpuslice_shared.base.errors import BadInput
from gpuslice_shared.base.units import MIB
from gpuslice_shared.base.yaml_limits import LimitedComposer

MAX_YAML_MIB = 8
MAX_FILE_MIB = 128  # For other formats, which parse far faster.
_NO_BREAK_SPACE = re.compile(rb"(?:^ *-?|:)\xc2\xa0", re.MULTILINE)


class _TextConstructor(SafeConstructor):
    """A YAML constructor that leaves every scalar as text, and refuses doubled keys.

    A label 1.10 or a host 007 thus keeps its spelling. The models convert the fields that really are numbers.
    """

    def flatten_mapping(self, node: MappingNode) -> None:
        """Check for doubled keys in a mapping that merges another with `<<`. The library checks only other mappings."""
        already_flattened = getattr(node, "merge", None)
        if not already_flattened:
            own_keys = [key for key, _ in node.value if isinstance(key, ScalarNode) and key.value != "<<"]
            if len(own_keys) < len(node.value):
                _require_unique(own_keys)
        super().flatten_mapping(node)


def _require_unique(keys: list[ScalarNode]) -> None:
    seen = set()
    for key in keys:
        if key.value in seen:
            raise DuplicateKeyError(None, None, f'found duplicate key "{key.value}"', key.start_mark)
        seen.add(key.value)


for _tag in ("int", "float", "bool", "timestamp"):
    _TextConstructor.add_constructor(f"tag:yaml.org,2002:{_tag}", SafeConstructor.construct_scalar)


def _parser() -> YAML:
    parser = YAML(typ="safe", pure=True)
    parser.Composer = LimitedComposer
    parser.Constructor = _TextConstructor
    return parser


def read_bytes(path: Path, max_mib: int = MAX_FILE_MIB) -> bytes:
    """Return the file's content, or raise BadInput with its path and the cause."""
    try:
        with path.open("rb") as file:
            return read_stream(file, path, max_mib)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None


def read_stream(stream: BinaryIO, path: Path | str, max_mib: int = MAX_FILE_MIB) -> bytes:
    """Return the stream's content. Reading stops at the limit, since a pipe or a device may have no end."""
    data = stream.read(max_mib * MIB + 1)
    _check_size(data, path, max_mib)
    return data


def _check_size(data: bytes, path: Path | str, max_mib: int) -> None:
    if len(data) > max_mib * MIB:
        raise BadInput(f"{path}: it is larger than the limit of {max_mib} MiB; is it the right file?")


def read_mapping(path: Path) -> dict[str, Any]:
    """Return the content of a YAML file that holds one mapping."""
    return parse_mapping(read_bytes(path, MAX_YAML_MIB), path)


def compose_all(data: bytes, path: Path | str) -> list[Node]:
    """Return each document as a tree of nodes that know their lines, for files that follow another program's rules."""
    with _explained(data, path), warnings.catch_warnings(action="ignore", category=ReusedAnchorWarning):
        return list(_parser().compose_all(data))


@contextmanager
def _explained(data: bytes, path: Path | str) -> Iterator[None]:
    """Refuse data that is too large, and turn the parser's error into a BadInput with the line and the likely fix."""
    _check_size(data, path, MAX_YAML_MIB)
    try:
        yield
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        if mark is None:
            raise BadInput(f"{path}: this is not UTF-8 text ({str(error).splitlines()[0]})") from None
        # A doubled key's message goes on to quote both values, which may be secrets.
        problem = str(getattr(error, "problem", "")).partition(" with value")[0]
        if pasted := _NO_BREAK_SPACE.search(data):
            line = data.count(b"\n", 0, pasted.end()) + 1
            raise BadInput(f"{path}:{line}: it has a no-break space, as from a web page; type a plain one") from None
        raise BadInput(f"{path}:{mark.line + 1}: {problem}{_likely_fix(problem)}") from None


def parse_mapping(data: bytes, path: Path) -> dict[str, Any]:
    """Parse YAML that must hold exactly one mapping. `path` is used only in error messages."""
    with _explained(data, path):
        # An empty document, as after a closing ---, does not count.
        documents = [document for document in _parser().load_all(data) if document is not None]
    if not documents:
        raise BadInput(f"{path}: expected lines of `key: value`, but it is empty")
    if len(documents) > 1:
        raise BadInput(f"{path}: it holds several documents, divided by ---; one is expected")
    (content,) = documents
    if not isinstance(content, dict):
        raise BadInput(f"{path}: expected lines of `key: value`")
    return content


def _likely_fix(problem: str) -> str:
    """Return a hint to append to the parser's description of a common mistake, or an empty string."""
    fixes = {
        "duplicate key": "keep one of the two",
        "character '\\t'": "use spaces, not tabs",
        "character '`'": "take out the ``` lines that came with it from a Markdown page",
        "mapping values are not allowed": "check the indentation, and quote a value that has a colon",
        "undefined alias": "its anchor must come first; quote a value that begins with *",
    }
    return next((f"; {fix}" for words, fix in fixes.items() if words in problem), "")


def as_yaml(content: object, *, compact: bool = False) -> str:
    """Return the content as YAML text, without wrapping long lines. `compact` puts innermost collections on one."""
    text = io.StringIO()
    yaml = YAML()
    yaml.width = 2**16
    if compact:
        yaml.default_flow_style = None
    yaml.dump(content, text)
    return text.getvalue()


def line_of(data: bytes, location: Sequence[str | int]) -> int:
    """Return the line of the key at `location`, a path of keys and indices, or of as much of the path as exists."""
    return line_in(next(node for node in _parser().compose_all(data) if isinstance(node, MappingNode)), location)


def line_in(node: Node, location: Sequence[str | int]) -> int:
    """Return the same as `line_of`, for a document that has been composed already."""
    line: int = node.start_mark.line
    for step in location:
        if isinstance(node, MappingNode):
            children = {str(key.value): (key, value) for key, value in node.value}
        elif isinstance(node, SequenceNode):
            children = {str(index): (item, item) for index, item in enumerate(node.value)}
        else:
            break
        if str(step) in children:
            key, node = children[str(step)]
            line = key.start_mark.line
    return line + 1
