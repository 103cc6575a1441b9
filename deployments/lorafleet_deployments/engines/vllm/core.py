"""vLLM's running processes, and calls to them that end when they do."""

import asyncio
from contextlib import suppress
from typing import Any

import psutil

from lorafleet.errors import UnavailableError
from lorafleet_deployments.engines.vllm.lifeline import kill
from lorafleet_deployments.engines.vllm.tally import Tally

POLL_S = 0.1


class Core:
    def __init__(self, llm: Any, processes: list[psutil.Process], tally: Tally) -> None:
        self.llm = llm  # vLLM's AsyncLLM
        self.processes = processes
        self.tally = tally
        self._closed = False

    def check_health(self) -> None:
        if self._closed:
            raise UnavailableError("The engine has been closed.")
        if self.llm.errored:
            raise UnavailableError("vLLM or one of its ranks has died. The replica's log says why.")

    async def until_down(self) -> UnavailableError:
        """vLLM has a flag for this, and no event."""
        while True:
            try:
                self.check_health()
            except UnavailableError as error:
                return error
            await asyncio.sleep(POLL_S)

    async def call_ranks(self, method: str, *args: Any) -> list[Any]:
        """Runs between two steps, after all that was sent before it, even if cancelled."""
        self.check_health()
        call = asyncio.create_task(self.llm.collective_rpc(method, args=args))
        down = asyncio.create_task(self.until_down())  # a dead vLLM never answers
        try:
            await asyncio.wait([call, down], return_when=asyncio.FIRST_COMPLETED)
        finally:
            down.cancel()
        if not call.done():
            call.cancel()
            raise down.result()
        try:
            return list(call.result())
        except Exception as error:
            raise UnavailableError(f"vLLM's workers have failed: {error}") from error

    async def close(self) -> None:
        self._closed = True
        await asyncio.to_thread(self._end_processes)

    def _end_processes(self) -> None:
        try:
            self.llm.shutdown()
        finally:
            kill(self.processes)  # vLLM knows of no workers once their core has died
            with suppress(psutil.Error):
                psutil.wait_procs(self.processes, timeout=5)
