"""Parses tool calls out of an answer's text, as it comes.

What may yet become a call is kept from the text. If it does not become one, it is given as text.
"""

import random
import re
import string
from collections.abc import Collection, Mapping
from contextlib import suppress

from lorafleet_cluster.gateway.events import ArgumentsDelta, CompletionOutput, ToolCall
from lorafleet_cluster.gateway.inference.call_arguments import Signature, json_object, json_text
from lorafleet_cluster.gateway.inference.call_formats import CallFormat
from lorafleet_cluster.gateway.inference.scanner import (
    NAME,
    SPACE,
    MalformedError,
    Reading,
    Scanner,
)

ARGUMENT_KEYS = ('"arguments"', '"parameters"')
ID_KEYS = ('"id"', '"tool_call_id"')
AFTER_A_BARE_CALL = re.compile(r"[\s,;\[\]]*")
BEFORE_A_BRACE = re.compile(r"[^{]*")
UNTYPED = Signature({})


class ToolParser:
    """Passes all text on, for an answer that cannot call tools. Subclasses find calls."""

    markers: Collection[str] = ()  # text that it must see, even if that is a special token
    num_calls = 0
    is_done = False  # it has the one call that the request allows

    def read(self, text: str, part: CompletionOutput) -> None:
        part.add_text(text)

    def finish(self, part: CompletionOutput) -> None:
        pass


class CallParser(ToolParser):
    """Finds calls of one format in free text. The space before them is dropped.

    In a stream, a call goes out as soon as it has a tool's name and the start of its arguments. If
    it then breaks off, its arguments are left unclosed, so that they do not parse.
    """

    def __init__(
        self,
        form: CallFormat,
        tools: Mapping[str, Signature],
        is_parallel: bool = True,
        is_streamed: bool = False,
    ) -> None:
        self.markers = form.markers
        self._form = form
        self._tools = tools
        self._is_parallel = is_parallel
        self._is_streamed = is_streamed
        self._scanner = Scanner()
        self._reading = self._answer()
        self._part = CompletionOutput(0)
        self._space: list[str] = []  # at the end of the text so far
        self._call: ToolCall | None = None  # once the one being read has a name
        self._arguments: list[str] = []
        self._num_sent = 0  # of those pieces

    def read(self, text: str, part: CompletionOutput) -> None:
        self._resume(text, part, is_last=False)

    def finish(self, part: CompletionOutput) -> None:
        self._resume("", part, is_last=True)
        if not self.num_calls:
            part.add_text("".join(self._space))

    def _resume(self, text: str, part: CompletionOutput, is_last: bool) -> None:
        self._part = part
        self._scanner.feed(text, is_last)
        next(self._reading, None)
        self._send_arguments()

    # Reading

    def _answer(self) -> Reading[None]:
        scanner, form = self._scanner, self._form
        if not form.opening:
            yield from self._or_text(self._bare_calls())
        marks = (form.opening, *form.framing) if form.opening and self._tools else form.framing
        while not self.is_done and (mark := (yield from scanner.until(marks, self._say))):
            scanner.pop_taken()
            if mark == form.opening:
                yield from self._or_text(self._tagged_calls(), mark)

    def _or_text(self, calls: Reading[None], opening: str = "") -> Reading[None]:
        """Reads calls, and gives whatever proves to be none as text."""
        num_calls = self.num_calls
        try:
            yield from calls
        except MalformedError:
            self._send_arguments()
            self._call, self._arguments, self._num_sent = None, [], 0
            self._say((opening if self.num_calls == num_calls else "") + self._scanner.pop_taken())

    def _tagged_calls(self) -> Reading[None]:
        scanner, form = self._scanner, self._form
        yield from scanner.expect(form.before)
        yield from self._one_call()
        while form.between is not None and not self.is_done:
            yield from scanner.run(SPACE)
            closing, _, rest = form.closing.partition(" ")
            if (yield from scanner.accept(closing)) or not (yield from scanner.peek()):
                yield from scanner.run(SPACE)
                yield from scanner.accept(rest)
                return
            yield from scanner.expect(form.between)
            yield from self._one_call()

    def _bare_calls(self) -> Reading[None]:
        yield from self._scanner.run(SPACE)
        yield from self._scanner.accept("[")
        while True:
            yield from self._one_call()
            if self.is_done:
                return
            yield from self._scanner.run(AFTER_A_BARE_CALL)
            if not (yield from self._scanner.peek()):
                return

    def _one_call(self) -> Reading[None]:
        scanner, form = self._scanner, self._form
        yield from self._named_call(form.head) if form.head else self._object_call()
        yield from scanner.expect(form.tail)
        for word in form.end_tag.split():
            yield from scanner.run(SPACE)
            if (yield from scanner.peek()):
                yield from scanner.expect(word)
        self._end_call()

    def _named_call(self, head: str) -> Reading[None]:
        scanner = self._scanner
        before, _, after = head.partition("NAME")
        yield from scanner.expect(before)
        name = yield from scanner.run(NAME)
        self._begin_call(name)
        if not after.startswith("*"):
            yield from scanner.expect(after)
        elif not (yield from scanner.run(BEFORE_A_BRACE)).rstrip().endswith(after[1:].rstrip()):
            raise MalformedError
        yield from self._form.arguments(scanner, self._write, self._tools[name])

    def _object_call(self) -> Reading[None]:
        """Reads an object with a name and arguments, in either order."""
        scanner, form = self._scanner, self._form
        name_key = f'"{form.keys[0]}"'
        keys = [name_key, *ARGUMENT_KEYS, '"type"', *(ID_KEYS if form.opening else ())]
        yield from scanner.expect(" { ")
        # No model begins a bare call with its arguments, so such JSON is not kept back.
        key = yield from scanner.accept(*(k for k in keys if form.opening or k != '"arguments"'))
        while True:
            if not key:
                raise MalformedError
            yield from scanner.expect(" : ")
            keys = [k for k in keys if k not in (ARGUMENT_KEYS if key in ARGUMENT_KEYS else [key])]
            if key in ARGUMENT_KEYS:
                yield from json_object(scanner, self._write, UNTYPED)
            elif key == name_key:
                yield from scanner.expect('"')
                self._begin_call((yield from scanner.run(NAME)))
                yield from scanner.expect('"')
            else:
                yield from json_text(scanner)
            yield from scanner.run(SPACE)
            if (yield from scanner.accept("}")):
                break
            yield from scanner.expect(", ")
            key = yield from scanner.accept(*keys)
        if not self._arguments and form.opening:  # with no tag around it, a name alone is only data
            self._write("{")

    # Writing

    def _say(self, text: str) -> None:
        if words := text.rstrip():
            self._part.add_text("".join(self._space) + words)
            self._space.clear()
        self._space.append(text[len(words) :])

    def _begin_call(self, name: str) -> None:
        if name not in self._tools:
            raise MalformedError
        self._call = ToolCall(new_call_id(), name, "")

    def _write(self, arguments: str) -> None:
        self._arguments.append(arguments)

    def _send_arguments(self) -> None:
        if self._is_streamed and self._call and (new := self._arguments[self._num_sent :]):
            if not self._num_sent:
                self._part.content.append(ToolCall(self._call.id, self._call.name, ""))
            self._part.add_text("".join(new), ArgumentsDelta)
            self._num_sent += len(new)

    def _end_call(self) -> None:
        if not (self._call and self._arguments):
            raise MalformedError
        self._write("}")
        self._send_arguments()
        self._call.arguments = "".join(self._arguments)
        (self._part.ended_calls if self._is_streamed else self._part.content).append(self._call)
        self._call, self._arguments, self._num_sent = None, [], 0
        self._space.clear()
        self._scanner.pop_taken()
        self.num_calls += 1
        self.is_done = not self._is_parallel


class ForcedCallParser(CallParser):
    """Parses an answer that a schema holds to bare calls. It has no text."""

    def _answer(self) -> Reading[None]:
        with suppress(MalformedError):  # it was cut short
            yield from self._bare_calls()


class CallOrValueParser(CallParser):
    """Parses one call or one JSON value. Only the very form that the schema gives is a call."""

    def _bare_calls(self) -> Reading[None]:
        yield from self._named_call(self._form.object_head)
        yield from self._scanner.expect(" }")
        self._end_call()


def new_call_id() -> str:
    """Returns nine letters and digits, which Mistral's templates insist on in the next chat."""
    return "".join(random.choices(string.ascii_letters + string.digits, k=9))
