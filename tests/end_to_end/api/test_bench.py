"""`lorafleet bench` on a fleet."""

import json

import pytest

from lorafleet.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture
def bench(fleet, monkeypatch, capsys):
    def bench(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(["bench", "--url", f"{fleet.url}/v1", "--runs", "2", *arguments])
        return ending.value.code, *capsys.readouterr()

    monkeypatch.setenv("LORAFLEET_ADDRESS", fleet.address)
    monkeypatch.setenv("XDG_DATA_HOME", fleet.env["XDG_DATA_HOME"])  # where its key is
    monkeypatch.delenv("LORAFLEET_API_KEY", raising=False)
    return bench


def test_it_measures_the_fleet_with_the_users_adapters(bench, fleet):
    status, out, err = bench("support", "--workload", "single", "--json")
    assert status == 0, err
    runs = json.loads(out)["single"]
    assert [sum(run["tiers"].values()) for run in runs] == [1, 1]
    assert all(run["tokens_per_s"] > 0 for run in runs)

    _, out, _ = bench("support", "--workload", "single", "--url", fleet.url)  # with no /v1
    headings, row = out.splitlines()
    assert "Tokens/s" in headings
    assert row.startswith("1 request, adapter")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["support", "--workload", "punica"], "(1): uniform needs 6, skewed needs 8. Push more"),
        (["absent"], "absent"),
        (["--base", "other"], "Choose one base with --base: tiny."),
        (["--url", "http://localhost:{port}/v1"], "key goes only to 127.0.0.1"),
    ],
)
def test_it_says_what_is_wrong_before_it_sends_anything(bench, fleet, arguments, complaint):
    status, out, err = bench(*(word.format(port=fleet.http_port) for word in arguments))
    assert (status, out) == (1, "")
    assert complaint in err
