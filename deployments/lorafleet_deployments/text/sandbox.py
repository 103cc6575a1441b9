"""Runs a tenant's chat template and tokenizer, which are code, in a process that can be killed."""

import io
import json
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorafleet.errors import UnavailableError
from lorafleet_deployments.runtime.subprocess import (
    WorkerExitedError,
    WorkerProcess,
    environment_without_credentials,
)
from lorafleet_deployments.text.tokenizer import DecodeTable
from lorafleet_store.names import quoted

MAX_TEMPLATE_BYTES = 128 * 2**10  # the longest published ones are under a quarter of this
WALL_S_PER_CPU_S = 15  # allows for a busy machine


@dataclass(frozen=True)
class SandboxLimits:
    run_s: float = 2  # of CPU time to render or to tokenize, and as much again for each MiB sent
    load_s: float = 15  # of CPU time to load a tokenizer
    memory_bytes: int = 2 * 2**30  # a call has at least half of it, whatever ran before


class SandboxError(Exception):
    """The template or tokenizer is at fault.

    The message completes a sentence that names it, as in "ran out of memory".
    """


class OverLimitError(SandboxError):
    """The template or tokenizer was stopped at a limit, and raised no error itself."""


class Sandbox:
    """Renders templates and runs tokenizers in a worker process.

    The process starts on first use, and again after a crash. Calls block, and must not overlap.
    """

    def __init__(self, limits: SandboxLimits) -> None:
        self._limits = limits
        self._worker: WorkerProcess | None = None

    def check(self, template: str) -> None:
        """Raises SandboxError unless the template compiles."""
        self._call("check", [template], self._limits.run_s)

    def render(
        self,
        template: str,
        variables: dict[str, Any],  # its special tokens, and any others
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """Returns the chat's text, by default as a prompt that asks for its next message."""
        chat = {
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }
        variables = {"documents": None} | variables | chat
        length = len(json.dumps(variables, ensure_ascii=False))
        max_length = 2 * (MAX_TEMPLATE_BYTES + length)
        (text,) = self._call("render", [template, variables, max_length], self._cpu_s(length))
        return text.decode()

    def encode(self, tokenizer: Path, text: str, add_special_tokens: bool) -> "array[int]":
        """Returns the text's token ids. The worker caches a tokenizer by its file's path."""
        self._call("load", [str(tokenizer)], self._limits.load_s)
        arguments = [str(tokenizer), text, add_special_tokens]
        (ids,) = self._call("encode", arguments, self._cpu_s(len(text)))
        return array("I", ids)

    def decode_table(self, tokenizer: Path) -> DecodeTable:
        """Returns the part of the tokenizer that decodes, which is safe to use in this process."""
        return DecodeTable(*self._call("decode_table", [str(tokenizer)], self._limits.load_s))

    def recycle(self) -> None:
        """Discards a worker that has died or uses over half of its memory.

        Thus what one tenant left in memory never fails another's call.
        """
        if worker := self._worker:
            import psutil  # most pushes start no worker, and need not import it

            limit = self._limits.memory_bytes / 2
            if not worker.is_alive or psutil.Process(worker.pid).memory_info().rss > limit:
                self.close()

    def kill(self) -> None:
        """Fails the call under way. Unlike the other methods, it is safe from any thread."""
        if worker := self._worker:
            worker.kill()

    def close(self) -> None:
        if worker := self._worker:
            self._worker = None
            worker.close()

    def _cpu_s(self, input_length: int) -> float:
        return self._limits.run_s * (1 + input_length / 2**20)

    def _call(self, name: str, arguments: list[Any], cpu_s: float) -> list[bytes]:
        """Calls one of `sandbox_worker.FUNCTIONS`, and returns the buffers that it made."""
        self._worker = worker = self._worker or WorkerProcess(
            "lorafleet_deployments.text.sandbox_worker",
            self._limits.memory_bytes,
            environment_without_credentials() | {"TOKENIZERS_PARALLELISM": "false"},
        )
        request = json.dumps([name, arguments]).encode()
        try:
            reply = io.BytesIO(worker.call(request, cpu_s=cpu_s, wall_s=cpu_s * WALL_S_PER_CPU_S))
        except WorkerExitedError as exited:
            self._worker = None
            raise _exit_error(exited, cpu_s) from None
        header = json.loads(reply.readline())
        if "limit" in header:
            raise OverLimitError(header["limit"])
        if "error" in header:
            raise SandboxError(f"gave the error {quoted(header['error'])}")
        return [reply.read(size) for size in header["sizes"]]


def _exit_error(exited: WorkerExitedError, cpu_s: float) -> Exception:
    if exited.is_over_cpu_limit:
        return OverLimitError(f"ran past its limit of {cpu_s:.1f} s")
    if exited.is_out_of_memory:
        return OverLimitError("ran out of memory")
    return UnavailableError(
        f"The process that runs templates and tokenizers ended (status {exited.status}). Try again."
    )
