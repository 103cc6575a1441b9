"""Runs a tenant's chat template and tokenizer, which are code, in a process that can be killed."""

import json
import os
import signal
import subprocess
import sys
from array import array
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil

from lorafleet.errors import UnavailableError
from lorafleet_deployments.text.tokenizer import DecodeTable
from lorafleet_store.names import quoted

# Runs a tenant's chat template and tokenizer, which are code, in a process that can be killed.


# A worker process, as its owner sees it.


MAX_TEMPLATE_BYTES = 128 * 2**10  # the longest published ones are under a quarter of this
MAX_REPLY_BYTES = 32 * 2**20
PASSED_ON = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "TZ")  # and so no credentials


@dataclass(frozen=True)
class SandboxLimits:
    run_s: float = 2  # of CPU time to render or to tokenize, and as much again for each MiB sent
    load_s: float = 15  # of CPU time to load a tokenizer
    memory_bytes: int = 2 * 2**30  # a call has at least half of it, whatever ran before


class SandboxError(Exception):
    """The template or tokenizer is at fault. The message goes on from its name: "ran out of..."."""


class OverLimitError(SandboxError):
    """It was stopped, rather than raising an error itself."""


class Sandbox:
    """Starts on first use, and again after a crash. Calls block, and must not overlap."""

    def __init__(self, limits: SandboxLimits) -> None:
        self._limits = limits
        self._process: subprocess.Popen[bytes] | None = None

    def check(self, template: str) -> None:
        self._call("check", [template], self._limits.run_s)

    def render(
        self,
        template: str,
        variables: dict[str, Any],  # its special tokens, and any others
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
    ) -> str:
        """The prompt that asks for the chat's next message."""
        chat = {"messages": messages, "tools": tools, "add_generation_prompt": True}
        variables = {"documents": None} | variables | chat
        length = len(json.dumps(variables, ensure_ascii=False))
        max_length = 2 * (MAX_TEMPLATE_BYTES + length)
        (text,) = self._call("render", [template, variables, max_length], self._seconds(length))
        return text.decode()

    def encode(self, tokenizer: Path, text: str, add_special_tokens: bool) -> "array[int]":
        self._call("load", [str(tokenizer)], self._limits.load_s)
        arguments = [str(tokenizer), text, add_special_tokens]
        (ids,) = self._call("encode", arguments, self._seconds(len(text)))
        return array("I", ids)

    def decode_table(self, tokenizer: Path) -> DecodeTable:
        return DecodeTable(*self._call("spell", [str(tokenizer)], self._limits.load_s))

    def recycle(self) -> None:
        """So that what one tenant left in memory never fails another's call."""
        if (process := self._process) and (
            process.poll() is not None
            or psutil.Process(process.pid).memory_info().rss > self._limits.memory_bytes / 2
        ):
            self.close()

    def kill(self) -> None:
        """Fails the call under way. Unlike the rest, it is safe from any thread."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.wait()
            self._worker.close()

    def _seconds(self, length: int) -> float:
        return self._limits.run_s * (1 + length / 2**20)

    def _call(self, name: str, arguments: list[Any], seconds: float) -> list[bytes]:
        process = self._process or self._start()
        try:
            self._worker.send_bytes(json.dumps([name, arguments, seconds]).encode())
            reply = json.loads(self._worker.recv_bytes(MAX_REPLY_BYTES))
            parts = [self._worker.recv_bytes(MAX_REPLY_BYTES) for _ in range(reply["parts"])]
        except (EOFError, OSError):
            self.close()
            raise _cause_of_death(process.returncode, seconds) from None
        if "limit" in reply:
            raise OverLimitError(reply["limit"])
        if "error" in reply:
            raise SandboxError(f"gave the error {quoted(reply['error'])}")
        return parts

    def _start(self) -> "subprocess.Popen[bytes]":
        environment = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
        self._worker, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                # -P keeps the working directory, which may hold anything, off the import path.
                [
                    sys.executable,
                    "-P",
                    "-m",
                    f"{__package__}.sandbox_worker",
                    str(self._limits.memory_bytes),
                ],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=environment | {"TOKENIZERS_PARALLELISM": "false"},
            )
        return self._process


def _cause_of_death(status: int, seconds: float) -> Exception:
    if status == -signal.SIGPROF:
        return OverLimitError(f"ran past its limit of {seconds:.1f} s")
    if status in (-signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS):
        return OverLimitError("ran out of memory")
    return UnavailableError(
        f"The process that runs templates and tokenizers ended (status {status}). Try again."
    )
