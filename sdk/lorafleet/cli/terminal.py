"""Prints what users and models wrote as text, never as markup or terminal commands."""

import re
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich.cells import cell_len

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def harmless(text: str) -> str:
    """Spells out control characters one by one, so a sequence split across parts is caught too."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r", ""))


def say(text: str = "", end: str = "\n", file: TextIO | None = None) -> None:
    print(harmless(text), end=end, file=file, flush=True)


def say_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], file: TextIO | None = None
) -> None:
    """One line for each row, never wrapped or cut, so that names can be copied and searched."""
    lines = [[" ".join(harmless(str(cell)).split()) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, widths, strict=True)
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in cells)
        say("  ".join(padded).rstrip(), file=file)
