"""What the SDK does about batch jobs when a fleet, a source or a disk lets it down."""

import itertools
import json
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest

import lorafleet
from lorafleet import _rows, batch
from lorafleet.v1.batches_pb2 import Batch, DownloadFileResponse

ROW = {"custom_id": "é", "body": {}}
ENDED = {"status": "STATUS_COMPLETED", "end_time": {"seconds": 1}, "output_file_id": "f"}
UNAVAILABLE = grpc.StatusCode.UNAVAILABLE


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(batch, "FIRST_POLL_S", 0.001)


def sent(scripted):
    return [type(request).__name__ for request in scripted.requests]


async def test_a_create_that_may_have_worked_is_not_repeated(scripted, ask):
    scripted.refusal = (UNAVAILABLE, "UNAVAILABLE", "Lost.")
    scripted.refuses = lambda request: hasattr(request, "input_file_id")
    with pytest.raises(lorafleet.UnavailableError):
        await ask(lambda client: client.batch([ROW]), max_retries=5)
    assert sent(scripted) == ["FileHeader", "CreateBatchRequest"]


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        ("absent.jsonl", "There is no file at absent.jsonl"),
        (".", "There is no file"),
        (ROW, "rows must be the path of a file"),
        (None, "rows must be the path of a file"),
        ([ROW, "text"], "Row 2 must be a dict"),
        ([ROW, ROW, {"body": {"temperature": float("nan")}}], "Cannot send row 3"),
        ([{"custom_id": "\ud800"}], "Cannot send row 1"),
        (itertools.repeat(ROW), "over 1 MiB"),
    ],
)
async def test_wrong_rows_are_refused_unsent(scripted, ask, monkeypatch, rows, said):
    monkeypatch.setattr(_rows, "MAX_FILE_BYTES", 1 << 20)
    with pytest.raises(lorafleet.InvalidRequestError, match=said):
        await ask(lambda client: client.batch(rows))
    assert not scripted.requests


def test_rows_may_come_from_a_cursor_that_belongs_to_this_thread(scripted, client):
    with closing(sqlite3.connect(":memory:")) as database:
        client.batch({"custom_id": id} for (id,) in database.execute("values ('a'), ('b')"))
    assert b"".join(scripted.chunks) == b'{"custom_id": "a"}\n{"custom_id": "b"}\n'


def test_rows_may_come_from_a_pipe(scripted, client, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as threads:
        threads.submit(pipe.write_bytes, b"rows" * 500_000)
        client.upload_file(pipe)
    assert b"".join(scripted.chunks) == b"rows" * 500_000


async def test_a_wait_outlasts_an_outage(scripted, ask):
    replies = [Batch(completed_rows=1), *[None] * 5, Batch(completed_rows=2, **ENDED)]
    scripted.GetBatch = lambda _, context: replies.pop(0) or context.abort(UNAVAILABLE, "Gone.")
    seen = []
    ended = await ask(lambda client: client.batch_job("j").wait(seen.append), max_retries=0)
    assert ([each.completed_rows for each in seen], ended.status) == ([1, 2], "completed")


async def test_a_wait_on_a_fleet_that_never_answered_fails_at_once(ask, dead_address):
    with pytest.raises(lorafleet.UnavailableError):
        await ask(lambda client: client.batch_job("j").wait(), address=dead_address)


async def test_a_wait_times_out_and_leaves_the_job(scripted, ask):
    with pytest.raises(lorafleet.DeadlineExceededError, match="The job j goes on"):
        await ask(lambda client: client.batch_job("j").wait(timeout=0.01))
    assert set(sent(scripted)) == {"GetBatchRequest"}


def cut_downloads(scripted, content, num_cuts):
    attempts = itertools.count()

    def download(request, context):
        yield DownloadFileResponse(chunk=content[:20])
        if next(attempts) < num_cuts:
            context.abort(UNAVAILABLE, "Cut.")
        yield DownloadFileResponse(chunk=content[20:])

    scripted.DownloadFile = download


async def test_a_download_that_is_cut_yields_each_row_once(scripted, ask):
    rows = [{"custom_id": f"{n}\u2028"} for n in range(5000)]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    scripted.replies["GetBatch"] = ENDED
    cut_downloads(scripted, lines.encode(), num_cuts=2)
    assert await ask(lambda client: client.batch_job("j").results()) == rows
    assert await ask(lambda client: client.batch_job("j").errors()) == []


async def test_a_download_that_fails_leaves_what_was_there(scripted, ask, tmp_path):
    (path := tmp_path / "out").write_text("old")
    cut_downloads(scripted, b"new" * 9, num_cuts=3)
    with pytest.raises(lorafleet.InvalidRequestError, match="exists"):
        await ask(lambda client: client.file("f").download(path))
    with pytest.raises(lorafleet.UnavailableError):
        await ask(lambda client: client.file("f").download(path, overwrite=True))
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
    await ask(lambda client: client.file("f").download(path, overwrite=True))
    assert [each.read_text() for each in tmp_path.iterdir()] == ["new" * 9]


async def test_a_job_that_failed_does_not_pass_for_an_empty_one(scripted, ask):
    scripted.replies["GetBatch"] = {"status": "STATUS_FAILED", "end_time": {}, "error": "Damaged."}
    with pytest.raises(lorafleet.LorafleetError, match="Damaged"):
        await ask(lambda client: client.batch_job("j").results())
