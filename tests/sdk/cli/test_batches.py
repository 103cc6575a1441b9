import json
import os
import shlex
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from lorafleet._convert import parse
from lorafleet.batch import BatchJob
from lorafleet.cli.batches import Pace
from lorafleet.types import Batch
from lorafleet.v1 import batches_pb2
from tests.sdk.cli.hostile import HOSTILE

ENDED = {"id": "j", "status": "STATUS_COMPLETED", "end_time": {"seconds": 1}}


@pytest.fixture(autouse=True)
def a_job(scripted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text("rows")
    scripted.replies["CreateBatch"] = {"id": "j"}
    scripted.replies["GetBatch"] = ENDED | {"output_file_id": "f"}
    scripted.replies["DownloadFile"] = {"chunk": b"new"}


def files():
    return {path.name: path.read_text() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("", "either -o FILE"),
        ("-o out --detach", "either -o FILE"),
        ("-o old.jsonl", "old.jsonl exists"),
        ("-o other.jsonl", "other.errors.jsonl exists"),
        ("-o rows.jsonl --overwrite", "holds the requests"),
        ("-o out --errors ./rows.jsonl --overwrite", "holds the requests"),
        ("-o out --errors ./out", "a file each"),
        ("-o absent/out", "not a folder"),
        ("-o . --overwrite", "not an ordinary file"),
        ("-o pipe --overwrite", "not an ordinary file"),
        ("-o -", "not to stdout"),
    ],
)
def test_results_with_nowhere_to_go_start_no_job(scripted, run, flags, said):
    Path("old.jsonl").write_text("old")
    Path("other.errors.jsonl").write_text("old")
    os.mkfifo("pipe")
    before = files()
    code, _, err = run("batch", "run", "rows.jsonl", *flags.split())
    assert (code, scripted.requests, files()) == (1, [], before)
    assert said in err


def test_overwriting_leaves_no_errors_of_an_earlier_job(run):
    for name in ("out.jsonl", "out.errors.jsonl"):
        Path(name).write_text("old")
    assert run("batch", "results", "j", "-o", "out.jsonl", "--overwrite")[0] == 0
    assert files() == {"rows.jsonl": "rows", "out.jsonl": "new"}


def test_a_file_that_appears_during_the_job_is_kept(scripted, run):
    scripted.refusal = "never sent"
    scripted.refuses = lambda request: Path("out").write_text("theirs") and False
    code, _, err = run("batch", "run", "rows.jsonl", "-o", "out")
    assert (code, files()["out"]) == (1, "theirs")
    assert "lorafleet batch results j" in err


def test_failed_rows_are_shown_as_text_and_fail_the_command(scripted, run):
    line = json.dumps({"error": {"line": 7, "message": HOSTILE}}) + "\n"
    scripted.replies["GetBatch"] = ENDED | {"error_file_id": "f", "failed_rows": 9}
    scripted.replies["DownloadFile"] = {"chunk": 9 * line.encode()}
    code, out, err = run("batch", "run", "rows.jsonl", "-o", "out", "--json")
    assert (code, json.loads(out)["failed_rows"], err.count("Line 7: ")) == (1, 9, 3)
    assert err.replace("\n", "").isprintable()
    assert files() == {"rows.jsonl": "rows", "out": "", "out.errors.jsonl": 9 * line}
    assert [run("batch", "status", "j", *flags)[0] for flags in ([], ["--wait"])] == [0, 1]


def test_an_interrupt_says_how_to_go_on_and_that_works(scripted, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(BatchJob, "wait", Mock(side_effect=KeyboardInterrupt))
        code, _, err = run("batch", "run", "rows.jsonl", "-o", "my answers")
    go_on, cancel = (line.partition("  lorafleet ")[2] for line in err.splitlines()[-2:])
    assert (code, cancel, len(scripted.requests)) == (130, "batch cancel j", 2)
    assert (run(*shlex.split(go_on))[0], files()["my answers"]) == (0, "new")


def test_the_pace_is_that_of_the_last_minute():
    job = parse(Batch, batches_pb2.Batch(status="STATUS_IN_PROGRESS", total_rows=50_000))
    pace = Pace()

    def at(seconds, answered, failed=0):
        return pace.describe(replace(job, completed_rows=answered, failed_rows=failed), seconds)

    assert at(0, 1000) == "1,000 of 50,000 rows, 0 failed"
    assert at(10, 2000, 500) == "2,500 of 50,000 rows, 500 failed, 100 rows/s, 0:07:55 left"
    assert at(100, 2000) == "2,000 of 50,000 rows, 0 failed"
    assert at(110, 2005) == "2,005 of 50,000 rows, 0 failed, 0.50 rows/s, 1 day, 2:39:50 left"
