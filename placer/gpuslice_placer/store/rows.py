"""A grant as a row of the table `grants`: its JSON record, and the columns by which it is found."""

import json
from collections.abc import Iterable, Mapping

from pydantic import TypeAdapter

from gpuslice_placer.engine.lifecycle.results import with_result
from gpuslice_placer.engine.model.records import Grant

GRANT = TypeAdapter(Grant)


def grant_row(grant: Grant) -> dict[str, object]:
    """Return the grant's row. A live grant gets no search terms, since it is searched for in memory."""
    columns = {name: getattr(grant, name) for name in ("id", "name", "user", "state", "created_at", "ended_at")}
    terms = [] if grant.live else search_terms((slot.host for slot in grant.slots), grant.request.tags)
    if grant.submitted_by and not grant.live:
        terms.append(submitter_term(grant.submitted_by))
    return columns | {
        "queue": grant.request.queue,
        "search_terms": "".join(terms),
        "result": with_result(grant).result or "",
        "record": GRANT.dump_json(grant, exclude_unset=True).decode(),
    }


def search_terms(hosts: Iterable[str], tags: Mapping[str, str]) -> list[str]:
    """Return a line of JSON for each host and tag. The column `search_terms` holds such lines, so they are a format.

    JSON escapes line breaks and NULs. So a term, with its line breaks, is a substring of the column only if it is a
    whole line of it, whatever text a tag has.
    """
    terms = [["host", host] for host in dict.fromkeys(hosts)] + [["tag", *tag] for tag in tags.items()]
    return [f"\n{json.dumps(term)}\n" for term in terms]


def start_of_tag_term(key: str) -> str:
    """Return the start that the search terms of a tag have in common, whatever its value."""
    return f"\n{json.dumps(['tag', key]).removesuffix(']')}, "


def submitter_term(user: str) -> str:
    """Return the search term of the grants that this user submitted for others."""
    return f"\n{json.dumps(['submitted_by', user])}\n"


def without_nul(text: str) -> str:
    """Replace each NUL, which PostgreSQL refuses even in a query, with a character that no stored name has."""
    return text.replace("\0", "\x01")
