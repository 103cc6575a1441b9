import json

import pytest


@pytest.mark.parametrize(
    ("by", "tokens"), [("hour", [1] * 4), ("day", [2, 1, 1]), ("month", [3, 1]), ("total", [4])]
)
def test_usage_is_summed_by_period(scripted, run, by, tokens):
    rows = [{"hour": {"seconds": 3600 * hour}, "output_tokens": 1} for hour in (0, 23, 24, 744)]
    scripted.replies["ListUsage"] = [{"rows": [row]} for row in rows]
    lines = json.loads(run("usage", "--by", by, "--json")[1])
    assert [line["output_tokens"] for line in lines] == tokens


@pytest.mark.parametrize("name", ["007", "1e5", "2026-01-02", "TRUE", "=1+1", "plain"])
def test_names_in_csv_stay_text(scripted, run, name):
    scripted.replies["ListUsage"] = {"rows": [{"tenant": name, "base": name, "requests": 2}]}
    assert run("usage", "--csv")[1].splitlines()[1] == f"total,'{name},'{name},,0,2,0,0,False"


def test_what_batch_jobs_used_has_lines_of_its_own(scripted, run):
    rows = [{"requests": 1, "is_batch": is_batch} for is_batch in (True, False, True)]
    scripted.replies["ListUsage"] = {"rows": rows}
    lines = json.loads(run("usage", "--json")[1])
    assert [(line["is_batch"], line["requests"]) for line in lines] == [(False, 1), (True, 2)]
    assert [line.split()[-1] for line in run("usage")[1].splitlines()] == ["BATCH", "-", "yes"]


def test_audit_reads_no_further_than_its_limit(scripted, run):
    scripted.replies["ListAuditEvents"] = [{"events": [{}, {}]}] * 3
    assert len(json.loads(run("audit", "--limit", 3, "--json")[1])) == 3
    assert len(scripted.requests) == 2
