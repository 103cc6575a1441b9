import json
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.batches import rows
from lorafleet_cluster.gateway.batches.rows import FileCheck, Row, answer_line, read_rows
from lorafleet_cluster.gateway.batches.sorting import RowTable

SEEDED = settings(
    derandomize=True,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def line_of(custom_id, prompt="hi", model="m"):
    fields = {"custom_id": custom_id, "body": {"model": model, "prompt": prompt}}
    return json.dumps(fields, ensure_ascii=False)


def read(tmp_path, content):
    (file := tmp_path / "rows.jsonl").write_bytes(content)
    return list(filter(None, read_rows(file)))


def summarize(tmp_path, content):
    check = FileCheck()
    for each in read(tmp_path, content):
        check.add(each)
    return check.summary()


@SEEDED
@given(
    prompts=st.lists(st.text(), min_size=1, max_size=5),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \t\r\n \r\n", "\n\ufeff"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    ends_line=st.booleans(),
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, prompts, ending, encoding, ends_line):
    text = ending.join(line_of(f"#{n}", prompt) for n, prompt in enumerate(prompts))
    found = [each.row for each in read(tmp_path, (text + ending * ends_line).encode(encoding))]
    assert [json.loads(row.body)["prompt"] for row in found] == prompts


@SEEDED
@given(junk=st.binary() | st.recursive(st.none() | st.floats() | st.text(), st.lists).map(repr))
def test_any_junk_leaves_its_neighbours_whole(tmp_path, junk):
    junk = junk if isinstance(junk, bytes) else junk.encode()
    first, *others, last = read(
        tmp_path, b"\n".join([line_of("a").encode(), junk, line_of("z").encode()])
    )
    assert [(each.row.custom_id, each.row.error) for each in (first, last)] == [
        ("a", ""),
        ("z", ""),
    ]
    assert all(each.row.error for each in others)


@SEEDED
@given(custom_id=st.text(min_size=1) | st.just("null"))
def test_a_result_is_one_line_with_the_rows_own_id(custom_id):
    (line,) = "".join(answer_line(Row(1, custom_id), "r", ['{"a":', "null}"])).splitlines()
    result = json.loads(line)
    assert (result["custom_id"], result["error"]) == (custom_id, None)
    assert result["response"]["body"] == {"a": None}


def test_a_line_that_is_too_long_is_one_bad_row(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_BODY_BYTES", 100)
    long, after = read(tmp_path, f"{line_of('a', 'x' * 999)}\n{line_of('b')}".encode())
    assert "over 100" in long.row.error
    assert (after.row.line, after.row.custom_id) == (2, "b")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n \n", "empty"),
        (line_of("a").encode("utf-16"), "Line 1: The line is not in UTF-8"),
        (json.dumps([json.loads(line_of("a"))], indent=2).encode(), "one JSON object"),
        (b'{"messages": []}', "custom_id"),
    ],
)
def test_a_file_with_no_request_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        summarize(tmp_path, content)


@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_MODELS"])
def test_a_file_past_a_limit_is_refused(tmp_path, monkeypatch, limit):
    content = "\n".join(line_of(name, model=name) for name in "abc").encode()
    monkeypatch.setattr(rows, limit, 3)
    assert summarize(tmp_path, content).models == ("a", "b", "c")
    monkeypatch.setattr(rows, limit, 2)
    with pytest.raises(InvalidRequestError, match="over 2"):
        summarize(tmp_path, content)


def test_sorting_keeps_no_more_than_a_chunk_in_memory(tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_text("\n".join(line_of(str(n), "x" * 10_000, f"m{n % 7}") for n in range(2000)))
    table = RowTable(tmp_path / "table", "/v1/completions")
    tracemalloc.start()
    try:
        for each in read_rows(file):
            table.add(each)
        order = [int(row.custom_id) % 7 for chunk in table.chunks({}) for row in chunk.rows]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        table.close()
    assert order == sorted(n % 7 for n in range(2000))
    assert peak < file.stat().st_size / 5
