"""Watches a stream of text for strings that may span its pieces."""

from collections.abc import Sequence


class Stops:
    def __init__(self, strings: Sequence[str]) -> None:
        self.is_reached = False
        self._strings = strings
        self._unsent = ""  # text that may yet turn out to begin one

    def add(self, text: str) -> str:
        """What is now known to come before the first of them."""
        if not self._strings:
            return text
        text, self._unsent = self._unsent + text, ""
        if found := [text.find(string) for string in self._strings if string in text]:
            self.is_reached = True
            return text[: min(found)]
        safe = min(unmatched_length(text, string) for string in self._strings)
        self._unsent = text[safe:]
        return text[:safe]

    def rest(self) -> str:
        return self._unsent


def unmatched_length(text: str, string: str) -> int:
    """The length of `text`, without an end of it that could grow into `string`."""
    start = text.find(string[0], max(len(text) - len(string), 0))
    while start >= 0 and not string.startswith(text[start:]):
        start = text.find(string[0], start + 1)
    return len(text) if start < 0 else start
