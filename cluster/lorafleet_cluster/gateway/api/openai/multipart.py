"""Reads a multipart form that holds one file, and passes the file's bytes on as they arrive."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.request import CLIENT_TIMEOUT_S
from lorafleet_store.names import quoted

FILE_FIELD = "file"
MAX_OTHER_BYTES = 64 << 10  # of all in a form but its file
HOW_TO_SEND = "Send a multipart form, as `curl -F purpose=batch -F file=@rows.jsonl` does."


class UploadForm:
    """A form in a request's body. Call `open_file`, and then read `chunks` to their end.

    Other fields may come before the file or after it, so `fields` is whole only at that end.
    """

    def __init__(self, content_type: str, body: AsyncIterator[bytes]) -> None:
        media_type, options = parse_options_header(content_type)
        if media_type != b"multipart/form-data" or not options.get(b"boundary"):
            raise InvalidRequestError(HOW_TO_SEND)
        self._boundary = options[b"boundary"]
        self._body = body
        self.fields: dict[str, str] = {}
        self._filename: str | None = None
        self._file_chunks: deque[bytes] = deque()  # parsed, and not yet passed on
        self._other_bytes = 0
        self._header, self._disposition = (bytearray(), bytearray()), b""
        self._field, self._value = "", bytearray()
        self.has_ended = False
        self._steps = self._parse()

    async def open_file(self) -> str:
        """Reads up to the start of the file, and returns its name."""
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT_S):
                async for _ in self._steps:
                    if self._filename is not None:
                        return self._filename
        except TimeoutError:
            raise InvalidRequestError(
                f"The file did not begin within {CLIENT_TIMEOUT_S} s. Send the form all at once."
            ) from None
        raise InvalidRequestError(f"The form has no file. {HOW_TO_SEND}", param=FILE_FIELD)

    async def chunks(self) -> AsyncIterator[bytes]:
        """Yields the file. It ends only if the whole form has arrived, and otherwise raises."""
        while True:
            while self._file_chunks:
                yield self._file_chunks.popleft()
            if not await anext(self._steps, False):
                return

    async def _parse(self) -> AsyncIterator[bool]:
        """Parses the body, and pauses after each piece of it."""
        try:
            parser = MultipartParser(
                self._boundary,
                {
                    "on_header_field": lambda data, i, j: self._header[0].extend(data[i:j]),
                    "on_header_value": lambda data, i, j: self._header[1].extend(data[i:j]),
                    "on_header_end": self._end_header,
                    "on_headers_finished": self._begin_part,
                    "on_part_data": self._take,
                    "on_part_end": self._end_part,
                    "on_end": self._end,
                },
            )
            async for piece in self._body:
                self._other_bytes += len(piece)
                parser.write(piece)
                self._check_size()
                yield True
                if self.has_ended:
                    return
        except FormParserError:
            raise InvalidRequestError(f"The form is malformed. {HOW_TO_SEND}") from None
        raise InvalidRequestError("The form is cut short, so its file may be too. Send it again.")

    def _end_header(self) -> None:
        name, value = self._header
        if name.lower() == b"content-disposition":
            self._disposition = bytes(value)
        self._header = bytearray(), bytearray()

    def _begin_part(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._field, self._disposition = options.get(b"name", b"").decode(errors="replace"), b""
        if self._field in self.fields or (self._field == FILE_FIELD and self._filename):
            raise InvalidRequestError(f"The form has {quoted(self._field)} twice. Give it once.")
        if self._field == FILE_FIELD:
            self._filename = options.get(b"filename", b"").decode(errors="replace") or "rows.jsonl"

    def _take(self, data: bytes, start: int, end: int) -> None:
        if self._field == FILE_FIELD:
            self._file_chunks.append(data[start:end])
            self._other_bytes -= end - start
        else:
            self._value += data[start:end]

    def _end_part(self) -> None:
        if self._field != FILE_FIELD:
            self.fields[self._field] = self._value.decode(errors="replace")
            self._value.clear()

    def _end(self) -> None:
        self.has_ended = True

    def _check_size(self) -> None:
        if self._other_bytes > MAX_OTHER_BYTES:
            raise InvalidRequestError(
                f"The form has over {MAX_OTHER_BYTES:,} bytes outside its field `{FILE_FIELD}`. "
                f"{HOW_TO_SEND}"
            )
