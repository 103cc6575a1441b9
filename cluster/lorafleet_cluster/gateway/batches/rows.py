"""Reads a file of requests, and writes a row's result. Both are JSON Lines, in OpenAI's form."""

import json
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.request import MAX_BODY_BYTES, Json
from lorafleet_store.batches.records import InputSummary
from lorafleet_store.names import quoted

MAX_ROWS = 500_000
MAX_MODELS = 10_000  # different names in one file
MAX_NAME_LENGTH = 512  # of a row's custom_id, its url and its models

FORM = 'Each line must be one JSON object, with "custom_id" and "body".'
FIELDS = {"custom_id", "method", "url", "body"}
PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt")  # as rendered


class Row(NamedTuple):
    """One request of a job, or why its line is none."""

    line: int
    custom_id: str | None
    body: str = ""  # JSON
    error: str = ""


class ReadRow(NamedTuple):
    """A row, with what it is sorted by."""

    row: Row
    url: str = ""
    models: tuple[str, ...] = ()
    prompt: bytes = b""


def read_rows(file: Path) -> Iterator[ReadRow | None]:
    """Yields a file's rows. None stands for text with no row, so that every step is short."""
    with file.open(encoding="utf-8", errors="surrogateescape") as text:
        number, is_line_start = 0, True
        for piece in iter(partial(text.readline, MAX_BODY_BYTES + 1), ""):
            number += is_line_start
            if is_line_start and len(piece) > MAX_BODY_BYTES:
                error = f"The line is over {MAX_BODY_BYTES:,} characters. Shorten it."
                yield ReadRow(Row(number, None, error=error))
            # Files that were joined have a byte order mark at the start of each part.
            elif is_line_start and (line := piece.removeprefix("\ufeff").strip()):
                yield _parse_row(number, line)
            else:
                yield None
            is_line_start = piece.endswith("\n")


def _parse_row(number: int, line: str) -> ReadRow:
    custom_id = None
    try:
        fields = _parse_object(line)
        custom_id = _custom_id(fields)
        if unknown := fields.keys() - FIELDS:
            raise ValueError(f"{quoted(min(unknown))} is no field of a row. Put options in body.")
        if fields.get("method", "POST") != "POST":
            raise ValueError("The row's method must be POST.")
        if not _is_name(url := fields.get("url", "")):
            raise ValueError("The row's url must be a route, such as /v1/chat/completions.")
        if not isinstance(body := fields.get("body"), dict):
            raise ValueError("The row needs a body: the request, as a JSON object.")
    except ValueError as error:
        return ReadRow(Row(number, custom_id, error=str(error)))
    prompt = to_json([body.get(name) for name in PROMPT_FIELDS], inf_nan_mode="null")
    return ReadRow(Row(number, custom_id, to_json(body).decode()), url, _models_of(body), prompt)


def _parse_object(line: str) -> Json:
    try:
        fields = from_json(line.encode(), allow_inf_nan=False)
    except UnicodeEncodeError:
        raise ValueError("The line is not in UTF-8. Save the file as UTF-8.") from None
    except ValueError as error:
        cause = str(error).replace("line 1 ", "")
        raise ValueError(f"The line is not valid JSON: {cause}. {FORM}") from None
    if not isinstance(fields, dict):
        raise ValueError(FORM)
    return fields


def _custom_id(fields: Json) -> str:
    if not (_is_name(custom_id := fields.get("custom_id")) and custom_id):
        raise ValueError(f"The row needs a custom_id: a text of 1 to {MAX_NAME_LENGTH} characters.")
    return str(custom_id)


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= MAX_NAME_LENGTH


def _models_of(body: Json) -> tuple[str, ...]:
    """Returns the names in a body. The dialect refuses a wrong one when the row runs."""
    mix = adapters if isinstance(adapters := body.get("adapters"), list) else []
    names = [body.get("model"), *(each.get("name") for each in mix if isinstance(each, dict))]
    return tuple(name for name in names if name and _is_name(name))


class FileCheck:
    """Finds what an input file holds, and refuses one that is past a limit or has no request."""

    def __init__(self) -> None:
        self._num_rows = self._num_good = 0
        self._first_error = "It is empty."
        self._endpoint = ""
        self._models: set[str] = set()

    def add(self, read: ReadRow | None) -> None:
        if read is None:
            return
        if not self._num_rows:
            self._first_error = f"Line {read.row.line:,}: {read.row.error}"
        self._num_rows += 1
        self._num_good += not read.row.error
        self._endpoint = self._endpoint or read.url
        self._models.update(read.models)
        if self._num_rows > MAX_ROWS:
            raise InvalidRequestError(f"The file has over {MAX_ROWS:,} rows. Split it.")
        if len(self._models) > MAX_MODELS:
            raise InvalidRequestError(f"The file names over {MAX_MODELS:,} models. Split it.")

    def summary(self) -> InputSummary:
        if not self._num_good:
            raise InvalidRequestError(f"The file has no request. {self._first_error}", param="file")
        models = tuple(sorted(self._models))
        return InputSummary(num_rows=self._num_rows, endpoint=self._endpoint, models=models)


def answer_line(row: Row, request_id: str, body: Iterable[str]) -> Iterator[str]:
    """Yields the line of a row that was answered, given the pieces of its reply's JSON."""
    response = {"status_code": 200, "request_id": request_id, "body": None}
    before, _, after = _line(row, request_id, None, response).rpartition("null")
    yield before
    yield from body
    yield after


def error_line(
    row: Row, request_id: str, code: str, message: str, reply: tuple[int, Json] | None = None
) -> str:
    """Returns the line of a row that failed. `reply` has its status and body, if it was sent."""
    response = reply and {"status_code": reply[0], "request_id": request_id, "body": reply[1]}
    return _line(row, request_id, {"code": code, "message": message, "line": row.line}, response)


def _line(row: Row, request_id: str, error: Json | None, response: Json | None) -> str:
    fields = {"id": f"batch_req_{request_id}", "custom_id": row.custom_id}
    return json.dumps(fields | {"error": error, "response": response}, separators=(",", ":")) + "\n"
