"""Stands in for the threads that compile grammars in vLLM's core, which serve the first to come."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from lorafleet_deployments.engines.constraint import COMPILING_THREADS
from lorafleet_deployments.engines.vllm import notes
from lorafleet_deployments.sharing.turns import Turns


class SchemaThreads:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(COMPILING_THREADS, "lorafleet-schemas")
        self._turns = Turns(in_all=COMPILING_THREADS, for_each=1)
        self._loop = asyncio.new_event_loop()  # the core has none
        threading.Thread(target=self._loop.run_forever, name="lorafleet-turns", daemon=True).start()

    def submit(self, create: Callable[..., Any], request: Any, *args: Any) -> Future[Any]:
        def unless_aborted() -> Any:
            return None if request.is_finished() else create(request, *args)

        work = self._turns.run(notes.read_share(request), unless_aborted, self._threads)
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def shutdown(self, wait: bool = True, cancel_futures: bool = False) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._threads.shutdown(wait, cancel_futures=cancel_futures)
