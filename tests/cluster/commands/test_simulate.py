import pytest
import typer
from typer.testing import CliRunner

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.cli import simulate
from lorafleet_cluster.simulator.hardware import (
    HardwareModel,
    StepModel,
    TransferModel,
    read_hardware,
)
from lorafleet_cluster.simulator.workload import read_lengths

app = typer.Typer()
app.command()(simulate)


def run(arguments):
    return CliRunner().invoke(app, arguments.split(), catch_exceptions=False)


def rows(arguments):
    output = run(arguments).output
    assert output.startswith("Simulated, not measured.")
    return [line.split() for line in output.splitlines() if line[:1].isdigit()][1:]


def test_it_finds_the_fewest_replicas_for_each_number_of_slots():
    workload = "--rate 15 --minutes 0.25 --adapters 30"
    few, many = rows(f"{workload} --slots 4,32")
    assert (few[2], many[2]) == ("met", "met")
    assert int(few[1]) > int(many[1])
    assert rows(f"{workload} --slots 4 --replicas {int(few[1]) - 1}")[0][2] == "missed"


def test_it_shows_a_pool_waking_and_going_back_to_zero(tmp_path):
    (tmp_path / "quick.yaml").write_text("startup_s: 30\nreport_s: 1")
    *sizes, _ = rows(
        f"--rate 0.1,0,0 --minutes 2 --replicas 0 --autoscale --hardware {tmp_path}/quick.yaml"
    )
    assert [size[2:] for size in sizes] == [["0", "0"], ["0", "1"], ["1", "0"], ["0", "0"]]


@pytest.mark.parametrize(
    "flag",
    [
        "--rate x",
        "--rate 0",
        "--rate nan",
        "--rate 1,000",
        "--slots 0",
        "--ranks 1.5",
        "--skew -1",
        "--minutes 0",
        "--replicas 0",
    ],
)
def test_a_bad_flag_is_named(flag):
    result = run(f"--rate 1 {flag}")
    assert result.exit_code == 2
    assert f"Invalid value for {flag.split()[0]}" in result.output


@pytest.mark.parametrize(
    "data",
    [
        b"TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16,374,44\n2023-11-16,1396,9",
        b"\xef\xbb\xbfPrompt tokens;Output tokens\r\n374;44,0\r\n;\r\n1396; 9\r\n5;0\r\n",
        'A title\n\noutput_tokens\tinput_tokens\n"44"\t374\n9\t1.396E+03\n'.encode("utf-16"),
    ],
)
def test_a_trace_is_read_however_it_was_saved(tmp_path, data):
    (tmp_path / "trace.csv").write_bytes(data)
    assert read_lengths(tmp_path / "trace.csv") == [(374, 44), (1396, 9)]


@pytest.mark.parametrize(
    ("read", "text", "words"),
    [
        (read_lengths, None, "Cannot read"),
        (read_lengths, "374,44", "no header"),
        (read_lengths, "prompt_tokens,output_tokens", "no request"),
        (read_lengths, "prompt_tokens;output_tokens\n1.396;9", "line 2: prompt_tokens is '1.396'"),
        (read_lengths, "prompt_tokens,output_tokens\n1,396,9", "line 2 has more cells"),
        (read_lengths, "prompt_tokens,output_tokens\n1,2\n3", "line 3: output_tokens is ''"),
        (read_lengths, "at,prompt_tokens,output_tokens\n0,1,2\nTotal,1,2", "line 3 sums up"),
        (read_hardware, None, "Cannot read"),
        (read_hardware, "a: [", "not valid YAML"),
        (read_hardware, "- 1", "must hold a mapping"),
        (read_hardware, "request: 8", "request: Not supported"),
        (read_hardware, "step: {tokens: 8}", "A step must take time"),
        (read_hardware, "load: {fixed_s: .nan}", "load.fixed_s"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, read, text, words):
    if text:
        (tmp_path / "file").write_text(text)
    with pytest.raises(ConfigurationError, match=words):
        read(tmp_path / "file")


def test_a_group_of_figures_replaces_the_default_group_whole(tmp_path):
    (tmp_path / "cpu.json").write_text('{"step": {"tokens": 288, "token_s": 1e-3}, "load": {}}')
    expected = HardwareModel(step=StepModel(tokens=288, token_s=0.001), load=TransferModel())
    assert read_hardware(tmp_path / "cpu.json") == expected
