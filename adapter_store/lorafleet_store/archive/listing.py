"""Cuts a long scan into pages. The next page goes on where the last ended, so listing is linear."""

import secrets
from collections.abc import AsyncIterator, Callable, Hashable
from typing import Any

import polars as pl
from cachetools import TTLCache

from lorafleet_store.paging import Page, PageRequest

OPEN_LISTINGS = 32  # each may hold a day of the fleet's rows
KEPT_S = 60

Row = tuple[Any, ...]
Scan = AsyncIterator[pl.DataFrame]


class Listings:
    """A token also has its last row's position, so any gateway can scan on from there."""

    def __init__(self, position_of: Callable[[Row], str]) -> None:
        self._position_of = position_of
        self._open: TTLCache[Hashable, tuple[pl.DataFrame, Scan]] = TTLCache(OPEN_LISTINGS, KEPT_S)

    async def page(
        self, query: Hashable, wanted: PageRequest, scan_after: Callable[[str], Scan]
    ) -> Page[Row]:
        """`query` is all that chooses the rows. `scan_after` gets a position, or an empty one."""
        try:
            rest, scan = self._open.pop((query, wanted.token))
        except KeyError:
            rest, scan = pl.DataFrame(), scan_after(wanted.token.partition(".")[0])
        while len(rest) <= wanted.size and (more := await anext(scan, None)) is not None:
            rest = pl.concat([rest, more]) if len(rest) else more
        rows = rest.head(wanted.size).rows()
        if len(rest) <= wanted.size:
            return Page(rows, "")
        token = f"{self._position_of(rows[-1])}.{secrets.token_hex(8)}"
        self._open[query, token] = rest.slice(wanted.size), scan
        return Page(rows, token)
