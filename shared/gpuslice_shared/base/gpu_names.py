"""Matches the GPU model names that people type with the names that drivers report.

A name is a set of words. It matches a GPU when its `words` are a subset of the GPU's `card_words`. Words are compared
whole, so that `a10` does not match an A100, `l4` an L40S, or `h200` a GH200.
"""

import re
from functools import lru_cache
from itertools import combinations

_PREFIX = r"nvidia|geforce|tesla|quadro|titan|rtx|gtx|pro"
_SUFFIX = r"ti|super|ada|nvl|pcie|sxm\d?|hbm\de?|[1-9]\d{1,2}gb"
# Matches words that are written as one, such as rtx2080ti or h100sxm. The chip's name is taken as short as possible.
_JOINED = re.compile(rf"((?:{_PREFIX})*)([a-z]{{1,2}}\d+?[a-z]??|\d{{4}}|)((?:{_SUFFIX})*)")
_SIZE = re.compile(r"(\d{1,3})(?:g|gb|gib)")
# People call some cards by words that the driver's name leaves out. Each pair is words of that name, and those implied.
_IMPLIED = (
    ({"h100", "hbm3"}, {"sxm", "sxm5"}),
    ({"gb10"}, {"dgx", "spark"}),
)


@lru_cache(maxsize=1024)
def words(name: str) -> frozenset[str]:
    """Return the words of a model's name, the same however they are joined and in any letter case."""
    found = frozenset(word for part in _parts(name) for word in _split(part))
    return found or frozenset([name])  # An empty set would match every GPU.


@lru_cache(maxsize=1024)
def card_words(name: str) -> frozenset[str]:
    """Return all the words that match a GPU, given the driver's name for it."""
    own = words(name)
    found = {*own, "nvidia"}  # Older drivers leave the maker out.
    for word in own:
        if size := _SIZE.fullmatch(word):
            found.add(size[1])  # A size may be written without its unit, as in a100_80.
        elif re.fullmatch(r"sxm\d", word):
            found.add("sxm")
    for required, implied in _IMPLIED:
        if required <= own:
            found |= implied
    if "h200" in own and "nvl" not in own:
        found |= {"sxm", "sxm5"}
    return frozenset(found | _joined_runs(name).keys())


def specificity(name: str, card: str) -> tuple[int, int]:
    """Return how much a name says of a GPU that it matches: its words that are no brand, and then those that are."""
    runs = _joined_runs(card)
    said = {each for word in words(name) for part in runs.get(word, [word]) for each in _split(part)} - {"nvidia"}
    brands = sum(bool(re.fullmatch(_PREFIX, word)) for word in said)
    return len(said) - brands, brands


def _joined_runs(name: str) -> dict[str, list[str]]:
    """Return each run of neighbouring parts of a driver's name, by how it is written as one word.

    These match the joined names that `_split` cannot take apart, such as titanxp and rtx4090d.
    """
    parts = ["nvidia", *(part for part in _parts(name) if part != "nvidia")]
    runs = (parts[first : last + 1] for first, last in combinations(range(len(parts)), 2))
    return {"".join(run): run for run in runs}


def _parts(name: str) -> list[str]:
    """Split a name at spaces, underscores and hyphens, and put it in lower case."""
    return re.findall(r"[^\s_-]+", name.lower())


def _split(part: str) -> list[str]:
    """Split one part of a name into words, so that rtx2080ti gives rtx, 2080 and ti. Sizes are spelt as in 80gb."""
    if size := _SIZE.fullmatch(part):
        return [f"{size[1]}gb"]
    if joined := _JOINED.fullmatch(part):
        prefixes, chip, suffixes = joined.groups()
        return [*re.findall(_PREFIX, prefixes), *filter(None, [chip]), *re.findall(_SUFFIX, suffixes)]
    return [part]
