"""Lets a parser read text that comes in pieces as if it were whole.

A parser is a generator, which pauses wherever the text so far leaves a question open. So its result
cannot depend on how the text is cut. It never goes back, so it takes linear time.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

from lorafleet_cluster.gateway.inference.detokenizer import unmatched_length

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = re.compile(r"[ \t\r\n]*")
NAME = re.compile(r"[\w.-]*")


class MalformedError(Exception):
    """The text is not of the form that was expected."""


class Scanner:
    def __init__(self) -> None:
        self._text, self._position = "", 0
        self._has_ended = False
        self._taken: list[str] = []

    def feed(self, text: str, is_last: bool = False) -> None:
        self._text, self._position = self._text[self._position :] + text, 0
        self._has_ended = is_last

    def pop_taken(self) -> str:
        """Returns the text that has been read since this was last called."""
        taken, self._taken = self._taken, []
        return "".join(taken)

    def peek(self) -> Reading[str]:
        """Returns the next character, or nothing at the end."""
        while self._position == len(self._text) and not self._has_ended:
            yield
        return self._text[self._position : self._position + 1]

    def accept(self, *choices: str) -> Reading[str]:
        """Reads and returns the first of these that comes next, if any does."""
        for choice in choices:
            while (ahead := self._text[self._position : self._position + len(choice)]) != choice:
                if self._has_ended or not choice.startswith(ahead):
                    break
                yield
            else:
                return self._take(self._position + len(choice))
        return ""

    def expect(self, phrase: str) -> Reading[None]:
        """Reads a phrase, in which a space stands for any amount of space, or none."""
        for number, word in enumerate(phrase.split(" ")):
            if number:
                yield from self.run(SPACE)
            if (yield from self.accept(word)) != word:
                raise MalformedError

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        """Reads and returns a run of a class of characters. `sink` gets it as it comes."""
        pieces = []
        while True:
            match = characters.match(self._text, self._position)
            assert match
            pieces.append(self._take(match.end(), sink))
            if self._position < len(self._text) or self._has_ended:
                return "".join(pieces)
            yield

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Gives `sink` the text before the next marker. Reads and returns that, if one comes."""
        while not (match := _any_of(markers).search(self._text, self._position)):
            rest = self._text[self._position :]
            if self._has_ended:
                self._take(len(self._text), sink)
                return ""
            safe = min((unmatched_length(rest, each) for each in markers), default=len(rest))
            self._take(self._position + safe, sink)
            yield
        self._take(match.start(), sink)
        return self._take(match.end())

    def _take(self, end: int, sink: Sink | None = None) -> str:
        text, self._position = self._text[self._position : end], end
        if text:
            self._taken.append(text)
            if sink:
                sink(text)
        return text


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
