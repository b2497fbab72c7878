"""Long answers: the parts in which they are made, and the pages in which a client may ask for them."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from gpuslice_placer.store.history import NEWEST_AUDIT_RECORD, NEWEST_GRANT
from gpuslice_placer.store.rows import without_nul
from gpuslice_placer.views.grants import View
from gpuslice_shared.base.errors import BadInput

T = TypeVar("T")
# An answer that is made piece by piece, so that it is never in memory as Python objects. Each part has some of the
# answer's fields, and the parts' lists are to be joined.
Parts = AsyncGenerator[View, None]

_Count = Annotated[int, Field(ge=0, lt=2**63)]
# A page token is JSON: how many entries of the caller's limit remain, and the position of the last entry that was sent.
_GRANT_TOKEN = TypeAdapter(tuple[_Count, tuple[Annotated[float, Field(allow_inf_nan=False)], str]])
_AUDIT_TOKEN = TypeAdapter(tuple[_Count, tuple[_Count, _Count]])
_OFFSET_TOKEN: TypeAdapter[int] = TypeAdapter(_Count)
_BAD_TOKEN = "page_token: must be the next_page_token of an earlier answer to this call"


class Page(NamedTuple):
    """The stretch of a listing that one answer covers."""

    size: int  # The most entries that it may have. With 0, it has all that remain.
    remaining: int  # The most entries that it and the later pages may have together.
    after: Any  # The position in the store after which it begins.

    async def parts(self, entries: AsyncIterator[tuple[Any, T]], part_of: Callable[[T], View]) -> Parts:
        """Yield a part for each of the page's entries, and then the next page's token if there may be more.

        `entries` are those that follow `after`, with their positions.
        """
        if not self.remaining:
            return
        count = 0
        async for position, entry in entries:
            yield part_of(entry)
            count += 1
            if count == self.remaining:
                return
            if count == self.size:
                yield {"next_page_token": page_token(self.remaining - count, position)}
                return


def page_token(remaining: int, position: object) -> str:
    """Return the token of the page that begins after a position in the store."""
    return json.dumps([remaining, position])


def page_of_live_rows(token: str) -> int:
    """Return the number of rows that come before a page of a list in memory. Its token is that number."""
    try:
        return _OFFSET_TOKEN.validate_json(token or "0")
    except ValidationError:
        raise BadInput(_BAD_TOKEN) from None


def page_of_grants(limit: int, size: int, token: str) -> Page:
    """Return the page of ended grants that a caller asks for."""
    page = _page(limit, size, token, _GRANT_TOKEN, NEWEST_GRANT)
    ended_at, grant_id = page.after
    return page._replace(after=(ended_at, without_nul(grant_id)))


def page_of_audit_log(limit: int, size: int, token: str) -> Page:
    """Return the page of the audit log that a caller asks for."""
    return _page(limit, size, token, _AUDIT_TOKEN, NEWEST_AUDIT_RECORD)


def _page(limit: int, size: int, token: str, token_type: TypeAdapter[Any], newest: object) -> Page:
    if size < 0:
        raise BadInput("page_size: must not be negative")
    if not token:
        return Page(size, limit, newest)
    try:
        return Page(size, *token_type.validate_json(token))
    except ValidationError:
        raise BadInput(_BAD_TOKEN) from None
