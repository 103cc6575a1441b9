"""The process behind `Sandbox`. Its standard input is a socket, on which it answers calls.

The kernel enforces its limits, so they hold in native code and after the parent's death. It ends
when the socket closes, and imports nothing heavy so that it is quick to replace.
"""

import json
import os
import resource
import signal
import sys
from array import array
from collections.abc import Callable
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any

from tokenizers import Tokenizer

from lorafleet_store.sandbox.chat_template import compiled
from lorafleet_store.sandbox.spelling import take_apart

MAX_IDS = 2**22
MAX_ERROR_LENGTH = 1000
PATIENCE = 15  # seconds on the clock for each second of CPU time, on a busy machine


class TooLongError(Exception):
    """A call's output is over its limit."""


def check(source: str) -> list[bytes]:
    compiled(source)
    return []


def render(source: str, variables: dict[str, Any], max_length: int) -> list[bytes]:
    pieces, length = [], 0
    for piece in compiled(source).generate(variables):
        length += len(piece)
        if length > max_length:
            raise TooLongError(f"wrote more than its limit of {max_length} characters")
        pieces.append(piece)
    return ["".join(pieces).encode()]


def load(path: str) -> list[bytes]:
    _tokenizer(path)
    return []


def encode(path: str, text: str, add_special_tokens: bool) -> list[bytes]:
    (encoding,) = _tokenizer(path).encode_batch_fast([text], add_special_tokens=add_special_tokens)
    if len(encoding) > MAX_IDS:
        raise TooLongError(f"made more than its limit of {MAX_IDS} tokens")
    return [array("I", encoding.ids).tobytes()]


def spell(path: str) -> list[bytes]:
    return take_apart(_tokenizer(path))


@lru_cache(maxsize=8)
def _tokenizer(path: str) -> Tokenizer:
    tokenizer: Tokenizer = Tokenizer.from_file(path)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


CALLS: dict[str, Callable[..., list[bytes]]] = {
    call.__name__: call for call in (check, render, load, encode, spell)
}


def answer(parent: Connection) -> None:
    name, arguments, seconds = json.loads(parent.recv_bytes())
    parts, failure = [], {}
    _set_timers(seconds)
    try:
        parts = CALLS[name](*arguments)
    except TooLongError as error:
        failure = {"limit": str(error)}
    except MemoryError:
        failure = {"limit": "ran out of memory"}
    except BaseException as error:  # a panic in Rust is no Exception
        failure = {"error": (str(error) or type(error).__name__)[:MAX_ERROR_LENGTH]}
    _set_timers(0)
    for message in (json.dumps({"parts": len(parts), **failure}).encode(), *parts):
        parent.send_bytes(message)


def _set_timers(seconds: float) -> None:
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, seconds * PATIENCE)


def main(memory_bytes: int) -> None:
    timers = (signal.SIGPROF, signal.SIGALRM)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, timers)
    for timer in timers:
        signal.signal(timer, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    # A failure to start has reached the log by now. Panics would put tenants' text there.
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    parent = Connection(sys.stdin.fileno())
    try:
        while True:
            answer(parent)
    except (EOFError, ConnectionError):
        os._exit(0)  # freeing its tokenizers one token at a time would take seconds


if __name__ == "__main__":
    main(int(sys.argv[1]))
