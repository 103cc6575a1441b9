"""Request lengths from a CSV file, such as the Azure LLM inference traces."""

import codecs
import csv
import re
from collections.abc import Iterator
from pathlib import Path

from lorafleet.errors import ConfigurationError

# Compared without case, spaces or punctuation.
PROMPT_NAMES = {"contexttokens", "prompttokens", "inputtokens", "requesttokens"}
OUTPUT_NAMES = {"generatedtokens", "outputtokens", "completiontokens", "responsetokens"}
HEADER_WITHIN = 20  # lines
# Not 1.000 or 1,000, which could each mean two things.
NUMBER = re.compile(r"\d{1,9}([.,]00?)?|\d([.,]\d+)?[eE]\+?0?\d")
TOTAL = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?", re.IGNORECASE)


def read_lengths(file: Path) -> list[tuple[int, int]]:
    """Each request's tokens in and out. One that has none of either failed, and is left out."""
    try:
        lengths = [pair for pair in _pairs(file, _lines(file)) if all(pair)]
    except csv.Error as error:
        raise ConfigurationError(f"{file} is not a CSV file: {error}.") from None
    if not lengths:
        raise ConfigurationError(f"{file} has no request with tokens both in and out. Add some.")
    return lengths


def _lines(file: Path) -> list[str]:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise ConfigurationError(f"Cannot read {file}: {error.strerror}.") from None
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace").splitlines()


def _pairs(file: Path, lines: list[str]) -> Iterator[tuple[int, int]]:
    start, delimiter, columns = _find_header(file, lines)
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    header = next(rows)
    for row in rows:
        if row == header or not "".join(row).strip():
            continue
        place = f"{file}, line {start + rows.line_num}"
        if any(cell.strip() for cell in row[len(header) :]):
            raise ConfigurationError(f"{place} has more cells than the header. Remove the extra.")
        if TOTAL.fullmatch(row[0].strip()):
            raise ConfigurationError(f"{place} sums up other lines. Remove it.")
        counts = []
        for column in columns:
            cell = row[column].strip() if column < len(row) else ""
            if not NUMBER.fullmatch(cell):
                raise ConfigurationError(
                    f"{place}: {header[column].strip()} is {cell[:40]!r}. "
                    "Write a whole number of tokens in digits alone, or remove the line."
                )
            counts.append(round(float(cell.replace(",", "."))))
        yield counts[0], counts[1]


def _find_header(file: Path, lines: list[str]) -> tuple[int, str, list[int]]:
    for number, line in enumerate(lines[:HEADER_WITHIN]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter), [])
            names = [re.sub("[^a-z]", "", cell.lower()) for cell in cells]
            prompts = [n for n, name in enumerate(names) if name in PROMPT_NAMES]
            outputs = [n for n, name in enumerate(names) if name in OUTPUT_NAMES]
            if prompts and outputs:
                if len(prompts + outputs) > 2:
                    raise ConfigurationError(f"{file} has two columns for one count. Remove one.")
                return number, delimiter, prompts + outputs
    raise ConfigurationError(
        f"{file} has no header that names the lengths. Give a CSV file with the columns "
        "prompt_tokens and output_tokens, or ContextTokens and GeneratedTokens."
    )
