"""The process behind `Sandbox`, which renders templates and runs tokenizers."""

import json
import os
import resource
import signal
import sys
from array import array
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from tokenizers import Tokenizer

from lorafleet_deployments.text.tokenizer import serialize_decode_table

# transformers' dialect of Jinja. Importing its own would make a worker ten times slower to start.
#
# Jinja's sandbox keeps a template away from Python's internals. It bounds neither time nor memory,
# even while compiling, so only a worker may use this.


@lru_cache(maxsize=256)
def compile_template(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(
        raise_exception=_raise_exception,
        strftime_now=lambda format: datetime.now().strftime(format),
        dict=_MakeDict(fromkeys=lambda *args: dict.fromkeys(*args)),
        namespace=_make_namespace,
    )
    return environment.from_string(source)


class _GenerationTag(Extension):
    """Marks the assistant's words for a trainer's loss, and prints them unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = parser.stream.expect("name:generation").lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_print"), [], [], body, lineno=line)

    def _print(self, caller: Callable[[], str]) -> str:
        return caller()


class _MakeDict(SimpleNamespace):
    """Stands in for `dict`, whose unbound methods a template must not reach."""

    def __call__(self, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _PublicNamespace(Namespace):
    """Filters call such attributes as `__html__` without asking the sandbox."""

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}, which starts with _")
        super().__setitem__(name, value)


def _make_namespace(*args: Any, **kwargs: Any) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*args, **kwargs).items():
        namespace[name] = value
    return namespace


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own escapes HTML and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


# The process behind `Sandbox`. Its standard input is a socket, on which it answers calls.
#
# The kernel enforces its limits, so they hold in native code and after the parent's death. It ends
# when the socket closes, and imports nothing heavy so that it is quick to replace.


MAX_IDS = 2**22
MAX_ERROR_LENGTH = 1000
PATIENCE = 15  # seconds on the clock for each second of CPU time, on a busy machine


class TooLongError(Exception):
    """A call's output is over its limit."""


def check(source: str) -> list[bytes]:
    compile_template(source)
    return []


def render(source: str, variables: dict[str, Any], max_length: int) -> list[bytes]:
    pieces, length = [], 0
    for piece in compile_template(source).generate(variables):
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
    return serialize_decode_table(_tokenizer(path))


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
