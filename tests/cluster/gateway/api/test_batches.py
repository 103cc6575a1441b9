"""Batch jobs through a whole gateway, as OpenAI's client, curl, the SDK and the CLI run them."""

import asyncio
import json
from collections import Counter
from datetime import timedelta
from urllib.parse import unquote

import grpc
import openai
import pytest

import lorafleet
from lorafleet.cli import main
from lorafleet.v1.batches_pb2 import UploadFileRequest
from lorafleet.v1.batches_pb2_grpc import BatchServiceStub
from lorafleet_cluster.gateway.api.openai.batches import BATCH_ENDPOINTS
from lorafleet_cluster.gateway.batches import chunk_run, runner
from tests.cluster.gateway.batches.test_running import row
from tests.cluster.gateway.scripted import KEY, running_gateway, until

pytestmark = pytest.mark.slow

ROWS = [row("a"), row("b", model="absent"), row("c")]
CONTENT = "".join(json.dumps(each) + "\n" for each in ROWS).encode()
JOB = {"endpoint": "/v1/completions", "completion_window": "24h"}
HOURS = {"anchor": "created_at", "seconds": 7200}


@pytest.fixture
async def gateway(store, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "POLL_S", 0.05)
    monkeypatch.setattr(chunk_run, "TICK_S", 0.05)
    async with running_gateway(store, tmp_path) as gateway:
        yield gateway


@pytest.fixture
async def api(gateway):
    """OpenAI's client, which here refuses any reply that is not in OpenAI's shape."""
    async with openai.AsyncOpenAI(
        base_url=f"http://127.0.0.1:{gateway.http_port}/v1",
        api_key=KEY,
        max_retries=0,
        http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
        _strict_response_validation=True,
    ) as api:
        yield api


async def ended(api, job):
    async with asyncio.timeout(60):
        while job.status in ("validating", "in_progress", "cancelling"):
            await asyncio.sleep(0.02)
            job = await api.batches.retrieve(job.id)
    return job


async def lines(api, file_id):
    return list(map(json.loads, (await api.files.content(file_id)).iter_lines()))


async def test_openais_client_runs_a_job(api):
    file = await api.files.create(file=("r.jsonl", CONTENT), purpose="batch", expires_after=HOURS)
    assert (file.bytes, file.filename) == (len(CONTENT), "r.jsonl")
    assert file.expires_at - file.created_at == 7200
    assert await api.files.wait_for_processing(file.id) == file
    assert (await api.files.content(file.id)).content == CONTENT

    options = {"metadata": {"run": "7"}, "output_expires_after": HOURS}
    job = await ended(api, await api.batches.create(input_file_id=file.id, **JOB, **options))
    assert (job.status, job.metadata, job.cancelled_at) == ("completed", {"run": "7"}, None)
    assert job.created_at <= job.in_progress_at <= job.completed_at < job.expires_at
    assert dict(job.request_counts) == {"total": 3, "completed": 2, "failed": 1}
    answers = {each["custom_id"]: each["response"] for each in await lines(api, job.output_file_id)}
    texts = {id: each["body"]["choices"][0]["text"] for id, each in answers.items()}
    assert texts == {"a": "abcd", "c": "abcd"}
    assert job.usage.total_tokens == 2 * answers["a"]["body"]["usage"]["total_tokens"]
    (error,) = await lines(api, job.error_file_id)
    assert (error["custom_id"], error["response"]["status_code"]) == ("b", 404)
    output = await api.files.retrieve(job.output_file_id)
    assert (output.purpose, output.expires_at - output.created_at) == ("batch_output", 7200)

    assert (await api.files.delete(file.id)).deleted
    for call in (api.files.retrieve, api.files.content, api.files.delete, api.batches.cancel):
        with pytest.raises(openai.NotFoundError):
            await call(file.id)


async def test_a_create_that_openais_client_retries_starts_one_job(gateway, api):
    async def lose_the_first(response):
        if not lost:
            lost.append(response)
            response.status_code = 502  # as from a load balancer

    lost, gateway.replicas.cached_tokens = [], 1
    file = await api.files.create(file=("r.jsonl", CONTENT), purpose="batch")
    hooks = {"response": [lose_the_first]}
    async with openai.DefaultAsyncHttpxClient(trust_env=False, event_hooks=hooks) as http:
        unlucky = api.with_options(http_client=http, max_retries=1)
        job = await unlucky.batches.create(input_file_id=file.id, **JOB)
    assert [each.id async for each in api.batches.list()] == [job.id]
    assert lost
    assert (await ended(api, job)).usage.input_tokens_details.cached_tokens == 2
    assert (await api.batches.create(input_file_id=file.id, **JOB)).id != job.id


async def test_openais_client_cancels_and_pages(gateway, api):
    gateway.replicas.go.clear()
    files = [(await api.files.create(file=CONTENT, purpose="batch")).id for _ in range(3)]
    jobs = [(await api.batches.create(input_file_id=id, **JOB)).id for id in files]
    assert [each.id async for each in api.batches.list(limit=2)] == jobs[::-1]
    assert [each.id async for each in api.files.list(limit=1)] == files[::-1]

    job = await ended(api, await api.batches.cancel(jobs[0]))
    assert (job.status, job.output_file_id, job.completed_at) == ("cancelled", None, None)
    assert job.cancelling_at <= job.cancelled_at
    assert len(await lines(api, job.error_file_id)) == 3
    assert [
        each.id async for each in api.files.list(purpose="batch", order="asc", limit=2)
    ] == files
    async for each in api.files.list(limit=1):  # each page then follows a file that is gone
        await api.files.delete(each.id)
    assert (await api.files.list()).data == []


async def curl(gateway, *fields):
    form = [word for field in fields for word in ("-F", field)]
    flags = ["-sS", "--noproxy", "*", "-H", f"authorization: Bearer {KEY}"]
    url = f"http://127.0.0.1:{gateway.http_port}/v1/files"
    process = await asyncio.create_subprocess_exec("curl", *flags, *form, url, stdout=-1)
    return json.loads((await process.communicate())[0])


async def test_a_forms_fields_count_before_or_after_a_long_file(gateway, api, tmp_path):
    (path := tmp_path / "rows.jsonl").write_bytes(content := CONTENT + (b" " * 999 + b"\n") * 2000)
    for fields, said in [
        (["purpose=fine-tune"], "purpose: Input should be 'batch'"),
        ([], "purpose: Field required"),
        (["purpose=batch", "expires_after[seconds]=5"], "from 1 hour to 30 days"),
        (["purpose=batch", "expires_after[days]=5"], "Not supported"),
    ]:
        for order in ([*fields, f"file=@{path}"], [f"file=@{path}", *fields]):
            assert said in (await curl(gateway, *order))["error"]["message"]
    assert (await api.files.list()).data == []
    file = await curl(gateway, f"file=@{path}", "expires_after[seconds]=3600", "purpose=batch")
    assert file["expires_at"] - file["created_at"] == 3600
    assert (await api.files.content(file["id"])).content == content


async def test_a_files_name_stays_text_in_a_header(gateway):
    name = 'é"; x=<b>\r\nset-cookie: a/../b'
    async with gateway.client() as client, gateway.http() as http:
        file = await client.upload_file(ROWS, filename=name)
        headers = (await http.get(f"/v1/files/{file.id}/content")).headers
    kind, _, encoded = headers["content-disposition"].partition("; filename*=UTF-8''")
    assert (kind, unquote(encoded), set(encoded) & set('"; /<\r')) == ("attachment", name, set())


async def test_every_route_checks_the_key_before_it_reads_a_body(gateway):
    for endpoint in BATCH_ENDPOINTS:
        reader, writer = await asyncio.open_connection("127.0.0.1", gateway.http_port)
        request = f"{endpoint.method} {endpoint.path.format(id='x')} HTTP/1.1"
        writer.write(f"{request}\r\nhost: a\r\ncontent-length: 999\r\n\r\n".encode())
        assert b" 401 " in await asyncio.wait_for(reader.readline(), 20)
        writer.close()


async def test_a_grpc_upload_needs_its_header_and_its_end(gateway, api):
    header, chunk = UploadFileRequest(header={}), UploadFileRequest(chunk=CONTENT)
    async with grpc.aio.insecure_channel(f"127.0.0.1:{gateway.grpc_port}") as channel:
        upload, key = BatchServiceStub(channel).UploadFile, [("authorization", f"Bearer {KEY}")]
        for messages, said in [([], "its header"), ([header, chunk], "before its `end`")]:
            assert said in await upload(iter(messages), metadata=key).details()
    assert (await api.files.list()).data == []


async def test_the_sdk_runs_and_cancels_jobs(gateway, tmp_path):
    async with gateway.client() as client:
        job = await client.batch(iter(ROWS), metadata={"step": 3})
        assert sorted([each["custom_id"] async for each in job.results()]) == ["a", "c"]
        assert [each["error"]["line"] async for each in job.errors()] == [2]
        done = await client.batch_job(job.id).get()
        assert (done.status, done.metadata) == ("completed", {"step": "3"})
        (billed,) = [each async for each in client.usage()]
        assert (billed.is_batch, billed.requests, billed.output_tokens) == (True, 2, 8)

        gateway.replicas.go.clear()
        file = await client.upload_file(ROWS, expires_after=timedelta(days=1))
        assert file.expire_time - file.create_time == timedelta(days=1)
        second = await client.batch(file, completion_window="2d")
        await until(lambda: gateway.replicas.num_running)
        await second.cancel()
        assert ((await second.wait()).status, (await job.cancel())) == ("cancelled", done)
        assert [each.id async for each in client.batches()] == [second.id, job.id]

        for rows in (ROWS, file):  # a refusal takes back the call's own upload, and no other
            with pytest.raises(lorafleet.InvalidRequestError, match="completion_window"):
                await client.batch(rows, completion_window="8d")
        assert [each.id async for each in client.files("batch")] == [file.id, done.input_file_id]
        assert (await client.file(file.id).download(tmp_path / "copy")).read_bytes() == CONTENT
        await client.file(file.id).delete()
        purposes = Counter([each.purpose async for each in client.files()])
        assert purposes == {"batch": 1, "batch_output": 3}


async def test_the_command_line_runs_a_file_from_windows(gateway, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LORAFLEET_ADDRESS", f"127.0.0.1:{gateway.grpc_port}")
    monkeypatch.setenv("LORAFLEET_API_KEY", KEY)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows").write_bytes(b"\xef\xbb\xbf" + CONTENT.replace(b"\n", b"\r\n\r\n"))

    def run():
        with pytest.raises(SystemExit) as exited:
            main(["batch", "run", "rows", "-o", "out.jsonl"])
        return exited.value.code

    assert await asyncio.to_thread(run) == 1
    out, err = capsys.readouterr()
    assert "is completed: 2 of 3 rows answered, 1 failed" in out
    assert "Line 3: " in err
    counts = [(tmp_path / f"out{kind}.jsonl").read_text().count("\n") for kind in ("", ".errors")]
    assert counts == [2, 1]
