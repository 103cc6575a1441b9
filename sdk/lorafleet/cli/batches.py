"""`lorafleet batch` and `lorafleet files`."""

import json
import shlex
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Annotated, Self

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TextColumn
from typer import Argument, Exit, Option, Typer

from lorafleet.batch import OnBatch, checked_destination
from lorafleet.cli.output import AsJson, echo, show, show_table, utc
from lorafleet.cli.parsing import parse_duration, parse_labels
from lorafleet.client import Client
from lorafleet.errors import InvalidRequestError, LorafleetError
from lorafleet.types import Batch

LINE_EVERY_S = 10  # where there is no terminal to draw on
RATE_OVER_S = 60
ERRORS_SHOWN = 3
INTERRUPTED = 130  # as a shell reports Ctrl-C

JobId = Annotated[str, Argument(help="From `lorafleet batch run` or `list`.")]
_OUTPUT = Option("--output", "-o", metavar="FILE", help="Where to write the answers.")
ErrorFile = Annotated[
    Path | None,
    Option(metavar="FILE", help="Where to write failed rows.", show_default="OUTPUT.errors.jsonl"),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace those files if they exist.")]
Limit = Annotated[int, Option(min=0, help="How many at most. 0 shows all.")]

batch_commands = Typer(help="Answer a file of requests in idle capacity.", no_args_is_help=True)
file_commands = Typer(help="Manage batch jobs' files.", no_args_is_help=True)


# lorafleet batch


@batch_commands.command()
def run(
    file: Annotated[Path, Argument(help="JSON Lines, in the form of OpenAI's Batch API.")],
    output: Annotated[Path | None, _OUTPUT] = None,
    errors: ErrorFile = None,
    overwrite: Overwrite = False,
    detach: Annotated[bool, Option("--detach", help="Print the job's id, and leave.")] = False,
    endpoint: Annotated[
        str | None, Option(help="The route that the rows are for.", show_default="the first row's")
    ] = None,
    window: Annotated[
        str | None, Option(help="How long it may take, up to 7d.", show_default="24h")
    ] = None,
    metadata: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="A note on the job. May be repeated.")
    ] = None,
    keep_for: Annotated[
        str | None, Option(help="How long the fleet keeps the answers.", show_default="30d")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a file of requests as a job, and write its answers."""
    if detach == (output is not None) or (detach and errors):
        raise InvalidRequestError("Give either -o FILE for the answers, or --detach.")
    if output and file.resolve() in (output.resolve(), (errors or _beside(output)).resolve()):
        raise InvalidRequestError(f"{file} holds the requests. Write the results elsewhere.")
    destination = output and _Destination.checked(output, errors, overwrite)
    with Client(timeout=None) as client:
        with Console(stderr=True).status("Uploading"):
            job = client.batch(
                file,
                endpoint=endpoint,
                completion_window=window,
                metadata=parse_labels(metadata),
                output_expires_after=None if keep_for is None else parse_duration(keep_for),
            )
        if destination:
            echo(f"Started {job.id}.", file=sys.stderr)
            _collect(client, job.id, destination, as_json)
        else:
            show({"id": job.id}, as_json, job.id)


@batch_commands.command()
def results(
    id: JobId,
    output: Annotated[Path, _OUTPUT],
    errors: ErrorFile = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Wait for a job, and write its answers."""
    destination = _Destination.checked(output, errors, overwrite)
    with Client(timeout=None) as client:
        client.batch_job(id).get()  # a wrong id needs no advice on how to go on
        _collect(client, id, destination, as_json)


@batch_commands.command()
def status(
    id: JobId,
    wait: Annotated[bool, Option("--wait", help="Until it ends. Exit as `run` does.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show how far a job has come."""
    with Client() as client:
        batch = client.batch_job(id).get()
        if wait:
            with _advising(id, f"status {id} --wait"), _progress() as on_progress:
                batch = client.batch_job(id).wait(on_progress)
    show(batch, as_json, _summary(batch))
    if wait and not _is_whole(batch):
        raise Exit(1)


@batch_commands.command("list")
def list_batches(limit: Limit = 100, as_json: AsJson = False) -> None:
    """List jobs, newest first."""
    with Client() as client:
        found = list(islice(client.batches(), limit or None))
    rows = (
        (
            *(each.id, each.status, each.total_rows, each.completed_rows, each.failed_rows),
            utc(each.create_time),
            " ".join(f"{key}={value}" for key, value in each.metadata.items()),
        )
        for each in found
    )
    headings = ["ID", "STATUS", "ROWS", "ANSWERED", "FAILED", "CREATED", "METADATA"]
    show_table(found, as_json, headings, rows, "No jobs. Start one with `lorafleet batch run`.")


@batch_commands.command()
def cancel(id: JobId, as_json: AsJson = False) -> None:
    """Stop a job, and keep the answers that it has."""
    with Client() as client:
        batch = client.batch_job(id).cancel()
    show(batch, as_json, _summary(batch))


# lorafleet files


@file_commands.command("list")
def list_files(limit: Limit = 100, as_json: AsJson = False) -> None:
    """List files of requests, answers and errors, newest first."""
    with Client() as client:
        found = list(islice(client.files(), limit or None))
    rows = (
        (f.id, f.purpose, decimal(f.size_bytes), utc(f.create_time), utc(f.expire_time), f.filename)
        for f in found
    )
    headings = ["ID", "PURPOSE", "SIZE", "CREATED", "EXPIRES", "NAME"]
    show_table(found, as_json, headings, rows, "No files.")


@file_commands.command()
def delete(
    id: Annotated[str, Argument(help="From `lorafleet files list`.")], as_json: AsJson = False
) -> None:
    """Delete a file before it expires, which frees its part of your quota."""
    with Client() as client:
        client.file(id).delete()
    show({"deleted": id}, as_json, f"Deleted {id}.")


# Collecting a job's results


@dataclass(frozen=True)
class _Destination:
    """The two files that a job's results go to."""

    output: Path
    errors: Path
    overwrite: bool

    @classmethod
    def checked(cls, output: Path, errors: Path | None, overwrite: bool) -> Self:
        """Refuses files that could not be written, before any time is spent on the job."""
        if Path("-") in (output, errors):
            raise InvalidRequestError("Results go to files, not to stdout. Name one.")
        answers = checked_destination(output, overwrite)
        errors = errors or _beside(output)
        if answers == checked_destination(errors, overwrite):
            raise InvalidRequestError("Give the answers and the errors a file each.")
        return cls(output.expanduser(), errors.expanduser(), overwrite)

    def flags(self) -> str:
        words = ["-o", str(self.output)]
        if self.errors != _beside(self.output):
            words += ["--errors", str(self.errors)]
        return shlex.join(words + ["--overwrite"] * self.overwrite)

    def write(self, client: Client, batch: Batch) -> None:
        """Writes the job's files, and leaves none from an earlier job to be taken for them."""
        if batch.output_file_id:
            client.file(batch.output_file_id).download(self.output, overwrite=self.overwrite)
        else:
            checked_destination(self.output, self.overwrite).write_bytes(b"")
        if batch.error_file_id:
            client.file(batch.error_file_id).download(self.errors, overwrite=self.overwrite)
        elif self.overwrite:
            self.errors.unlink(missing_ok=True)


def _beside(output: Path) -> Path:
    return output.parent / f"{output.name.removesuffix('.jsonl')}.errors.jsonl"


def _collect(client: Client, id: str, destination: _Destination, as_json: bool) -> None:
    """Waits for a job and writes its results. It exits with 1 unless every row was answered."""
    with _advising(id, f"results {id} {destination.flags()}"):
        with _progress() as on_progress:
            batch = client.batch_job(id).wait(on_progress)
        if has_rows := bool(batch.output_file_id or batch.error_file_id):
            destination.write(client, batch)
    written = [f"The answers are in {destination.output}."] * has_rows
    show(batch, as_json, _summary(batch), *written)
    if batch.error_file_id:
        echo(f"The other rows are in {destination.errors}, which begins:", file=sys.stderr)
        with destination.errors.open("rb") as lines:
            for line in islice(lines, ERRORS_SHOWN):
                echo(f"  {_describe_error(line)}", file=sys.stderr)
    if not _is_whole(batch):
        raise Exit(1)


@contextmanager
def _advising(id: str, command: str) -> Iterator[None]:
    """Says how to go on if the block is cut short, since the job does not end with it."""
    try:
        yield
    except (KeyboardInterrupt, LorafleetError, OSError) as error:
        is_interrupt = isinstance(error, KeyboardInterrupt)
        echo("Interrupted." if is_interrupt else f"Error: {error}", file=sys.stderr)
        echo(f"This does not stop the job. To go on:  lorafleet batch {command}", file=sys.stderr)
        echo(f"To cancel it:  lorafleet batch cancel {id}", file=sys.stderr)
        raise Exit(INTERRUPTED if is_interrupt else 1) from None


def _is_whole(batch: Batch) -> bool:
    return batch.status == "completed" and not batch.failed_rows


def _summary(batch: Batch) -> str:
    state = str(batch.status).replace("_", " ")
    return (
        f"{batch.id} {'has' if state in ('failed', 'expired') else 'is'} {state}: "
        f"{batch.completed_rows:,} of {batch.total_rows:,} rows answered, "
        f"{batch.failed_rows:,} failed. It has used {batch.prompt_tokens:,} prompt tokens and "
        f"{batch.output_tokens:,} output tokens. {batch.error}"
    ).rstrip()


def _describe_error(line: bytes) -> str:
    row = json.loads(line)
    error = row["error"]
    return f"Line {error['line']}: {error['message']}"


# Showing progress


class Pace:
    """Describes a job's progress, with its rate over the last minute and the time that is left."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque()  # times, and the rows done by then

    def describe(self, batch: Batch, now: float) -> str:
        if batch.status == "validating":
            return "Checking the rows"
        done = batch.completed_rows + batch.failed_rows
        self._marks.append((now, batch.completed_rows))  # bad rows fail at no cost
        while len(self._marks) > 2 and self._marks[0][0] < now - RATE_OVER_S:
            self._marks.popleft()
        then, answered_then = self._marks[0]
        parts = [f"{done:,} of {batch.total_rows:,} rows", f"{batch.failed_rows:,} failed"]
        if batch.status == "cancelling":
            parts.append("cancelling")
        elif batch.completed_rows > answered_then and now > then:
            rate = (batch.completed_rows - answered_then) / (now - then)
            left = timedelta(seconds=round((batch.total_rows - done) / rate))
            parts += [f"{rate:,.{2 if rate < 10 else 0}f} rows/s", f"{left} left"]
        return ", ".join(parts)


@contextmanager
def _progress() -> Iterator[OnBatch]:
    """Shows a bar on a terminal, and elsewhere a line now and then."""
    console, pace, next_line_at = Console(stderr=True), Pace(), 0.0
    columns = BarColumn(20), TextColumn("{task.description}")
    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task("", total=None)

    def draw(batch: Batch) -> None:
        done, text = (
            batch.completed_rows + batch.failed_rows,
            pace.describe(batch, time.monotonic()),
        )
        bar.update(task, description=text, completed=done, total=batch.total_rows or None)

    def write_line(batch: Batch) -> None:
        nonlocal next_line_at
        text = pace.describe(batch, now := time.monotonic())
        if now >= next_line_at and batch.end_time is None:
            echo(text, file=sys.stderr)
            next_line_at = now + LINE_EVERY_S

    if console.is_terminal:
        with bar:
            yield draw
    else:
        yield write_line
