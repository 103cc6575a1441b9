"""Reads a call's arguments in each notation that models use, and writes them as JSON as they come.

Numbers stay as the model wrote them, since parsing would round them. No reader writes the object's
last brace: that follows once the whole call is known to be sound.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pydantic_core import from_json

from lorafleet_cluster.gateway.inference.scanner import (
    NAME,
    SPACE,
    MalformedError,
    Reading,
    Scanner,
    Sink,
)
from lorafleet_cluster.gateway.request import Json

MAX_DEPTH = 100  # each piece of text passes through a generator for each level
MAX_ALTERNATIVES = 128  # that are read for a parameter's types, on the event loop

WORD = re.compile(r"[\w.+-]*")
JSON_WORD = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
JSON_TEXT = re.compile(r'[^"\\\x00-\x1f]*')
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
PYTHON_ESCAPES = {"'": "'", "\n": "", "x": r"\u00", "a": r"\u0007", "v": r"\u000b", "/": r"\\/"}
NUM_DIGITS = {"u": 4, "x": 2}  # that follow an escape
BARE_KEY = re.compile(r"[^:{}\[\],<]*")
TAGGED_KEY = re.compile(r"[^<>\n]*")
GEMMA_QUOTE = '<|"|>'
TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


class Signature:
    """The types of a tool's parameters, which tell `3` from `"3"` where both are written alike."""

    def __init__(self, schema: Json) -> None:
        self._schema = schema
        self._types: dict[str, set[str]] = {}
        self._properties: Json | None = None

    def types_of(self, key: str) -> Collection[str]:
        """Returns JSON's types that a parameter may have, or none if the schema does not say."""
        if self._properties is None:
            found = (each.get("properties") for each in self._alternatives(self._schema))
            self._properties = {k: v for p in found if isinstance(p, dict) for k, v in p.items()}
        if key in self._properties and key not in self._types:
            alternatives = self._alternatives(self._properties[key])
            self._types[key] = {kind for each in alternatives for kind in _own_types(each)}
        return self._types.get(key, ())

    def _alternatives(self, schema: Any) -> Iterator[Json]:
        """Yields a schema, and those that it refers to or combines, nearest first."""
        found, seen = [schema], set()
        for schema in islice(found, MAX_ALTERNATIVES):  # which grows
            if isinstance(schema, dict) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                for keyword in ("anyOf", "oneOf", "allOf"):
                    found += _listed(schema.get(keyword, []))[:MAX_ALTERNATIVES]
                if isinstance(reference := schema.get("$ref"), str):
                    found.append(self._target_of(reference))

    def _target_of(self, reference: str) -> Any:
        target: Any = self._schema
        for step in reference.split("/", MAX_DEPTH)[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return target


def _own_types(schema: Json) -> Iterator[str]:
    for kind in _listed(schema.get("type", []))[:MAX_ALTERNATIVES]:
        if isinstance(kind, str):
            yield "number" if kind == "integer" else kind
    choices = _listed(schema.get("enum", []))
    yield from map(_type_of, choices[:MAX_ALTERNATIVES] + choices[-1:])  # null is often the last
    if "const" in schema:
        yield _type_of(schema["const"])
    if schema.get("nullable"):
        yield "null"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _type_of(value: object) -> str:
    return TYPES.get(type(value), "number")


ArgumentReader = Callable[[Scanner, Sink, Signature], Reading[None]]


# Literals


@dataclass(frozen=True)
class JsonReader:
    """Checks JSON, and passes it on unchanged."""

    scanner: Scanner
    write: Sink

    def value(self, depth: int = 0) -> Reading[None]:
        if depth > MAX_DEPTH:
            raise MalformedError
        first = yield from self.scanner.peek()
        if first in ("{", "["):
            self.write((yield from self.container(depth)))
        elif not (yield from self._string()):
            word = self._word((yield from self.scanner.run(WORD)))
            if not JSON_WORD.fullmatch(word):
                raise MalformedError
            self.write(word)

    def container(self, depth: int = 0) -> Reading[str]:
        """Reads an object or an array. Returns its last bracket, which it has not written."""
        scanner, write = self.scanner, self.write
        write(opening := (yield from scanner.accept("{", "[")))
        closing, separator = "}" if opening == "{" else "]", ""
        yield from scanner.run(SPACE, write)
        while not (yield from scanner.accept(closing)):
            yield from scanner.expect(separator)
            write(separator)
            yield from scanner.run(SPACE, write)
            if opening == "{":
                yield from self._key()
                yield from scanner.run(SPACE, write)
                yield from scanner.expect(":")
                write(":")
                yield from scanner.run(SPACE, write)
            yield from self.value(depth + 1)
            yield from scanner.run(SPACE, write)
            separator = ","
        return closing

    def _word(self, word: str) -> str:
        return word

    def _key(self) -> Reading[None]:
        if not (yield from self._string()):
            raise MalformedError

    def _string(self) -> Reading[bool]:
        """Reads a string, if one comes next."""
        scanner, write = self.scanner, self.write
        if not (yield from scanner.accept('"')):
            return False
        write('"')
        yield from scanner.run(JSON_TEXT, write)
        while (yield from scanner.accept("\\")):
            if not (letter := (yield from scanner.accept(*'n"\\/bfrtu'))):
                raise MalformedError
            write(f"\\{letter}{(yield from self._digits(letter))}")
            yield from scanner.run(JSON_TEXT, write)
        yield from scanner.expect('"')
        write('"')
        return True

    def _digits(self, letter: str) -> Reading[str]:
        digits = ""
        for _ in range(NUM_DIGITS.get(letter, 0)):
            if not (digit := (yield from self.scanner.accept(*"0123456789abcdefABCDEF"))):
                raise MalformedError
            digits += digit
        return digits


class PythonReader(JsonReader):
    """Reads Python's literals, which templates mix with JSON's."""

    def _word(self, word: str) -> str:
        return PYTHON_WORDS.get(word, word)

    def _string(self) -> Reading[bool]:
        scanner, write = self.scanner, self.write
        if not (quote := (yield from scanner.accept('"', "'"))):
            return False
        write('"')
        while (end := (yield from scanner.until((quote, "\\"), _escaping(write)))) != quote:
            if not end:
                raise MalformedError
            letter = yield from scanner.accept(*'n"\\bfrtu', *PYTHON_ESCAPES)
            escape = PYTHON_ESCAPES.get(letter, f"\\{letter}") if letter else r"\\"
            write(escape + (yield from self._digits(letter)))
        write('"')
        return True


class GemmaReader(PythonReader):
    """Reads Gemma 4's literals, whose keys are bare and whose strings have a token for a quote."""

    def _key(self) -> Reading[None]:
        if not (yield from self._string()):
            self.write(_quoted((yield from self.scanner.run(BARE_KEY)).strip()))

    def _string(self) -> Reading[bool]:
        if not (yield from self.scanner.accept(GEMMA_QUOTE)):
            return (yield from super()._string())
        yield from _text_until((GEMMA_QUOTE,), self.scanner, self.write)
        return True


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaping(write: Sink) -> Sink:
    return lambda text: write(_quoted(text)[1:-1])


def _text_until(ends: tuple[str, ...], scanner: Scanner, write: Sink) -> Reading[None]:
    """Reads text that has no escapes, and writes it as a string."""
    write('"')
    if not (yield from scanner.until(ends, _escaping(write))):
        raise MalformedError
    write('"')


# Notations


def plain_object(scanner: Scanner, write: Sink, _: Signature) -> Reading[None]:
    """Reads `{"city": "Oslo"}`."""
    yield from _object(JsonReader(scanner, write))


def json_object(scanner: Scanner, write: Sink, signature: Signature) -> Reading[None]:
    """Reads a plain object, or one in a string, as Granite may write it."""
    if (yield from scanner.peek()) != '"':
        return (yield from plain_object(scanner, write, signature))
    try:
        text = from_json((yield from json_text(scanner))).strip()
        is_an_object = isinstance(from_json(text, allow_inf_nan=False), dict)
    except ValueError:
        raise MalformedError from None
    if not is_an_object:
        raise MalformedError
    write(text[:-1])


def json_text(scanner: Scanner) -> Reading[str]:
    """Reads a JSON value, and returns its text."""
    pieces: list[str] = []
    yield from JsonReader(scanner, pieces.append).value()
    return "".join(pieces)


def gemma_object(scanner: Scanner, write: Sink, _: Signature) -> Reading[None]:
    """Reads `{city:<|"|>Oslo<|"|>}`."""
    yield from _object(GemmaReader(scanner, write))


def _object(reader: JsonReader) -> Reading[None]:
    if (yield from reader.scanner.peek()) != "{":
        raise MalformedError
    yield from reader.container()


def keywords(scanner: Scanner, write: Sink, _: Signature) -> Reading[None]:
    """Reads `city='Oslo', days=3`."""
    write("{")
    separator = ""
    yield from scanner.run(SPACE)
    while key := (yield from scanner.run(NAME)):
        yield from scanner.expect(" = ")
        write(f"{separator}{_quoted(key)}: ")
        yield from PythonReader(scanner, write).value()
        yield from scanner.run(SPACE)
        if not (yield from scanner.accept(",")):
            return
        yield from scanner.run(SPACE)
        separator = ", "


@dataclass(frozen=True)
class Tagged:
    """Reads arguments that each stand in tags, where a string has no quotes."""

    before_key: str
    after_key: str
    after_value: str
    padding: str = ""  # on each side of a value, and no part of it

    def __call__(self, scanner: Scanner, write: Sink, signature: Signature) -> Reading[None]:
        write("{")
        separator = ""
        yield from scanner.run(SPACE)
        while (yield from scanner.accept(self.before_key)):
            key = (yield from scanner.run(TAGGED_KEY)).strip()
            yield from scanner.expect(self.after_key)
            yield from scanner.accept(self.padding)
            write(f"{separator}{_quoted(key)}: ")
            yield from self._value(scanner, write, signature.types_of(key))
            yield from scanner.run(SPACE)
            separator = ", "

    def _value(self, scanner: Scanner, write: Sink, types: Collection[str]) -> Reading[None]:
        ends = (self.padding + self.after_value, self.after_value)
        nulls = (word + end for word in ("null", "None") for end in ends)
        if "null" in types and (yield from scanner.accept(*nulls)):
            write("null")
        elif set(types) - {"null"} == {"string"}:
            yield from _text_until(ends, scanner, write)
        else:  # only the whole of it shows whether it is a literal
            pieces: list[str] = []
            if not (yield from scanner.until(ends, pieces.append)):
                raise MalformedError
            write(_typed("".join(pieces), types))


def _typed(text: str, types: Collection[str]) -> str:
    """Returns the JSON of a bare value: the literal that it spells, or else a string."""
    literal = text.strip()
    try:
        try:
            kind = _type_of(from_json(literal, allow_inf_nan=False))
        except ValueError:
            kind = _type_of(from_json(literal := _from_python(literal)))
    except (ValueError, MalformedError):
        return _quoted(text)
    return (
        literal if kind != "string" and (kind in types or "string" not in types) else _quoted(text)
    )


def _from_python(literal: str) -> str:
    scanner, pieces = Scanner(), list[str]()
    scanner.feed(literal, is_last=True)
    next(PythonReader(scanner, pieces.append).value(), None)
    if scanner.pop_taken() != literal:
        raise MalformedError
    return "".join(pieces)
