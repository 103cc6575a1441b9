"""The benchmark's client, against a real gateway and against replies of other servers' shapes."""

import json
from itertools import accumulate

import pytest

from lorafleet.errors import InvalidRequestError, LorafleetError, UnavailableError
from lorafleet_cluster.bench.client import BenchClient, RecordedResponse, parse_response
from lorafleet_cluster.bench.metrics import RunMetrics, table_cells
from lorafleet_cluster.bench.workloads import BenchRequest
from tests.cluster.gateway.scripted import KEY, LETTERS, running_gateway
from tests.fleet import free_ports

HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"


def recorded(*chunks, cut=0):
    """Chunk n is whole at second n + 1. Its first half came with the one before."""
    events = [f"data: {json.dumps(chunk)}\n\n".encode() for chunk in chunks]
    frames = [b"%x\r\n%b\r\n" % (len(event), event) for event in events] + [b"0\r\n\r\n"]
    starts = accumulate(map(len, frames), initial=len(HEAD))
    sizes = [start + len(frame) // 2 for start, frame in zip(starts, frames, strict=False)]
    data = HEAD + b"".join(frames)
    return RecordedResponse(0, data[: len(data) - cut], [(size, n) for n, size in enumerate(sizes)])


def chunk(text="x", **choice):
    return {"choices": [{"text": text, **choice}]}


def usage(count):
    return {"usage": {"completion_tokens": count}}


@pytest.mark.slow
async def test_it_gets_whole_answers_from_a_gateway_and_reports_refusals(store, tmp_path):
    async with running_gateway(store, tmp_path) as gateway:
        url, replicas = f"http://127.0.0.1:{gateway.http_port}/v1", gateway.replicas
        target = BenchClient(url, "b", ["absent"], KEY)
        batch = [BenchRequest(None, [n], n) for n in range(1, 8)]
        answers = await target.run(batch, 2)

        assert [a.token_ids for a in answers] == [LETTERS[:n] for n in range(1, 8)]
        assert answers[-1].text == "abcdefg"
        assert all(a.sent < a.times[0] and a.times == sorted(a.times) for a in answers)
        assert max(sum(b.sent <= a.sent < b.times[-1] for b in answers) for a in answers) <= 2
        requests = sorted((request for _, request in replicas.attempts), key=lambda r: r.prompt)
        assert [(r.prompt, r.sampling.temperature, r.stop_token_ids) for r in requests] == [
            ((n,), 0, frozenset()) for n in range(1, 8)
        ]

        with pytest.raises(LorafleetError, match=r"answered 404: .*absent"):
            await target.run([BenchRequest(0, [1], 1), *batch], 1)
        assert len(replicas.attempts) == len(batch)  # it sent no more
        with pytest.raises(LorafleetError, match="answered 401"):
            await BenchClient(url, "b", [], "wrong").run(batch, 2)
        with pytest.raises(LorafleetError, match="server's HTTP address"):
            await BenchClient(f"http://127.0.0.1:{gateway.grpc_port}/v1", "b", []).run(batch, 1)


async def test_a_wrong_url_is_named():
    with pytest.raises(InvalidRequestError, match="must be like"):
        BenchClient("localhost:8080", "b", [])
    url = f"http://127.0.0.1:{free_ports(1)[0]}/v1"
    with pytest.raises(UnavailableError, match=f"Cannot reach {url}"):
        await BenchClient(url, "b", []).run([BenchRequest(None, [1], 1)], 1)


def test_figures_come_from_when_each_chunk_was_whole_however_many_tokens_it_holds():
    last = chunk(token_ids=[4, 5], finish_reason="length") | {"served": {"tier": "disk"}}
    coalesced = recorded(chunk(token_ids=[1, 2, 3]), chunk("", token_ids=[]), last)
    without_ids = recorded(*[chunk()] * 3, chunk("", finish_reason="length") | usage(3))
    answers = [parse_response(coalesced, 5), parse_response(without_ids, 3)]

    assert [answer.times for answer in answers] == [[1, 3], [1, 2, 3]]
    figures = RunMetrics.of(answers)
    assert figures == RunMetrics(8 / 3, 1000, 750, 2000, {"disk": 1})
    runs = [
        figures,
        RunMetrics(1, 3000, 750, 1, {"slot": 2, "disk": 1}),
        RunMetrics(9, 2000, 750, 1, {}),
    ]
    rate, first, *_, tiers = table_cells(runs)
    assert (rate, first, tiers) == ("2.7 (1.0 to 9.0)", "2,000 (1,000 to 3,000)", "2 slot, 2 disk")


@pytest.mark.parametrize(
    ("recording", "complaint"),
    [
        (recorded(chunk(token_ids=[1]), {"choices": []} | usage(2)), "had 1 tokens, not 2"),
        (recorded(chunk(), chunk() | usage(3)), "had 3 tokens, not 2"),
        (recorded(chunk()), "had 1 tokens, not 2"),
        (recorded({"choices": []} | usage(2)), "had 0 tokens, not 2"),
        (recorded(chunk(), {"error": {"message": "It died."}}), "broke off: It died."),
        (recorded(chunk(), chunk(), cut=20), "cut short"),
        (RecordedResponse(0, b"", []), "cut short"),
        (recorded("ping"), "not a stream of completions"),
    ],
)
def test_an_answer_without_all_its_tokens_is_an_error(recording, complaint):
    with pytest.raises(LorafleetError, match=complaint):
        parse_response(recording, 2)
