"""Checks tenants' JSON schemas. A new one takes a process, and may take it seconds."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from cachetools import LRUCache

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.engines.json_schema import check_schema
from lorafleet_deployments.sharing.shares import Share
from lorafleet_deployments.sharing.turns import Turns

AT_ONCE = 2


class SchemaChecks:
    def __init__(self) -> None:
        self._turns = Turns(in_all=AT_ONCE, for_each=1)
        self._threads = ThreadPoolExecutor(AT_ONCE, "schemas")
        self._passed: LRUCache[tuple[str, bytes], bool] = LRUCache(10_000)

    async def check(self, share: Share, schema: str, param: str) -> None:
        key = (share.tenant, hashlib.sha256(schema.encode()).digest())
        if self._passed.get(key):
            return
        try:
            await self._turns.run(share, partial(check_schema, schema), self._threads)
        except InvalidRequestError as error:
            raise InvalidRequestError(str(error), param=param) from None
        self._passed[key] = True
