"""The process behind `Sandbox`, which renders chat templates and runs tokenizers.

It imports nothing heavy, so that it is quick to replace. Thus it sets up transformers' dialect of
Jinja itself: importing transformers would make it ten times slower to start.
"""

import json
from array import array
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from tokenizers import Tokenizer

from lorafleet_deployments.runtime.subprocess import serve
from lorafleet_deployments.text.tokenizer import serialize_decode_table

MAX_IDS = 2**22
MAX_ERROR_LENGTH = 1000


class OutputTooLongError(Exception):
    """A call's output is over its limit."""


def handle(request: bytes) -> bytes:
    """Runs one of `FUNCTIONS`. The reply is a line of JSON, and then the function's buffers."""
    name, arguments = json.loads(request)
    buffers: list[bytes] = []
    header: dict[str, Any]
    try:
        buffers = FUNCTIONS[name](*arguments)
        header = {"sizes": list(map(len, buffers))}
    except OutputTooLongError as error:
        header = {"limit": str(error)}
    except MemoryError:
        header = {"limit": "ran out of memory"}
    except BaseException as error:  # a panic in Rust is no Exception
        header = {"error": (str(error) or type(error).__name__)[:MAX_ERROR_LENGTH]}
    return b"".join([json.dumps(header).encode(), b"\n", *buffers])


def check(source: str) -> list[bytes]:
    compile_template(source)
    return []


def render(source: str, variables: dict[str, Any], max_length: int) -> list[bytes]:
    pieces, length = [], 0
    for piece in compile_template(source).generate(variables):
        length += len(piece)
        if length > max_length:
            raise OutputTooLongError(f"wrote more than its limit of {max_length} characters")
        pieces.append(piece)
    return ["".join(pieces).encode()]


def load(path: str) -> list[bytes]:
    _load_tokenizer(path)
    return []


def encode(path: str, text: str, add_special_tokens: bool) -> list[bytes]:
    tokenizer = _load_tokenizer(path)
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    if len(encoding) > MAX_IDS:
        raise OutputTooLongError(f"made more than its limit of {MAX_IDS} tokens")
    return [array("I", encoding.ids).tobytes()]


def decode_table(path: str) -> list[bytes]:
    return serialize_decode_table(_load_tokenizer(path))


@lru_cache(maxsize=8)
def _load_tokenizer(path: str) -> Tokenizer:
    tokenizer: Tokenizer = Tokenizer.from_file(path)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


FUNCTIONS: dict[str, Callable[..., list[bytes]]] = {
    function.__name__: function for function in (check, render, load, encode, decode_table)
}


@lru_cache(maxsize=256)
def compile_template(source: str) -> Template:
    """Compiles a template in transformers' dialect of Jinja.

    Jinja's sandbox keeps a template away from Python's internals. It bounds neither time nor
    memory, even while compiling, so only a worker process may call this.
    """
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(
        raise_exception=_raise_exception,
        strftime_now=lambda format: datetime.now().strftime(format),
        dict=_SafeDict(fromkeys=lambda *args: dict.fromkeys(*args)),
        namespace=_make_namespace,
    )
    return environment.from_string(source)


class _GenerationTag(Extension):
    """Prints a `{% generation %}` block unchanged. It marks the text for a trainer's loss."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = parser.stream.expect("name:generation").lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_print"), [], [], body, lineno=line)

    def _print(self, caller: Callable[[], str]) -> str:
        return caller()


class _SafeDict(SimpleNamespace):
    """Stands in for `dict`, whose unbound methods a template must not reach."""

    def __call__(self, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _SafeNamespace(Namespace):
    """Refuses private names, since filters call the likes of `__html__` outside the sandbox."""

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}, which starts with _")
        super().__setitem__(name, value)


def _make_namespace(*args: Any, **kwargs: Any) -> Namespace:
    namespace = _SafeNamespace()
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
    """Replaces Jinja's filter, which escapes HTML and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


if __name__ == "__main__":
    serve(handle)
