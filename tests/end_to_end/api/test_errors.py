"""Each mistake gets its status and its cause over both protocols, and disturbs nobody else."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import grpc
import pytest

import lorafleet
from lorafleet.v1 import adapters_pb2, adapters_pb2_grpc, inference_pb2, inference_pb2_grpc
from tests import models

pytestmark = pytest.mark.slow

Code = grpc.StatusCode


@pytest.fixture(autouse=True)
def bystander(fleet):
    """Asks the same question all through each test, and must always get the same answer."""
    done = Event()

    def ask(client):
        return client.model("support").complete([5, 6, 7], max_tokens=8, temperature=0).token_ids

    def keep_asking(client):
        answers = []
        while not done.is_set():
            answers.append(ask(client))
        return [*answers, ask(client)]

    with fleet.client() as client, ThreadPoolExecutor() as pool:
        expected, answers = ask(client), pool.submit(keep_asking, client)
        yield
        done.set()
        assert all(answer == expected for answer in answers.result())


@pytest.fixture
def refused(fleet):
    """Makes one mistake in four ways: over gRPC and HTTP, whole and streamed."""

    def check(code, status, cause, model="support", prompt=(5, 6), key=None, **options):
        key = fleet.key if key is None else key
        fields = {"model": model, "prompts": [{"tokens": {"ids": prompt}}], "options": options}
        metadata = [("authorization", f"Bearer {key}")] if key else []
        with grpc.insecure_channel(fleet.address) as channel:
            stub = inference_pb2_grpc.InferenceServiceStub(channel)
            with pytest.raises(grpc.RpcError) as whole:
                stub.Generate(inference_pb2.GenerateRequest(**fields), metadata=metadata)
            request = inference_pb2.StreamGenerateRequest(**fields)
            with pytest.raises(grpc.RpcError) as streamed:
                next(stub.StreamGenerate(request, metadata=metadata))
        answers = [(error.value.code(), error.value.details()) for error in (whole, streamed)]
        with fleet.http(key) as http:
            for stream in (False, True):
                body = {"model": model, "prompt": prompt, "stream": stream, **options}
                response = http.post("/v1/completions", json=body)
                answers.append((response.status_code, response.json()["error"]["message"]))
        assert [answer for answer, _ in answers] == [code, code, status, status]
        for _, message in answers:
            assert cause in message
            assert "Traceback" not in message
            assert str(fleet.folder) not in message

    return check


@pytest.mark.parametrize(
    "name", ["nobody", "", "support@", "a:b", "../support", pytest.param("é" * 9000, id="long")]
)
def test_unknown_adapter(refused, name):
    refused(Code.NOT_FOUND, 404, "There is no adapter", model=name)


@pytest.mark.parametrize("name", ["support@9", "support@0", "support@canary"])
def test_unknown_version(refused, name):
    refused(Code.NOT_FOUND, 404, "has no version or alias", model=name)


def test_missing_key(refused):
    refused(Code.UNAUTHENTICATED, 401, "key is missing", key="")


def test_wrong_key(refused):
    refused(Code.UNAUTHENTICATED, 401, "not one of this fleet's", key="lf-wrong")


def test_prompt_past_the_context(refused):
    refused(Code.INVALID_ARGUMENT, 400, "context of 32768 tokens", prompt=[5] * 32768)


def test_answer_past_the_context(refused):
    refused(
        Code.INVALID_ARGUMENT, 400, "max_tokens to 32760 or less", prompt=[5] * 8, max_tokens=32761
    )


@pytest.mark.parametrize(
    ("cause", "mistake"),
    [
        ("outside the vocabulary", {"prompt": [models.VOCAB_SIZE]}),
        ("outside the vocabulary", {"prompt": [-1]}),
        ("prompt is empty", {"prompt": []}),
        ("temperature", {"temperature": -1}),
        ("top_p", {"top_p": -0.1}),
        ("max_tokens", {"max_tokens": 0}),
        ("logprobs", {"logprobs": 21}),
        ("stop", {"stop": [""]}),
        ("n: ", {"n": 1025}),
        ("presence_penalty", {"presence_penalty": 3}),
        ("logit_bias has a token id outside", {"logit_bias": {models.VOCAB_SIZE: 1}}),
    ],
)
def test_bad_request(refused, cause, mistake):
    refused(Code.INVALID_ARGUMENT, 400, cause, **mistake)


def assert_push_refused(fleet, refused, name, folder, cause):
    blobs = fleet.blobs("tenants", "uploads")
    with fleet.client() as client:
        with pytest.raises(lorafleet.AdapterRefusedError, match=cause) as error:
            client.model(name).push(folder)
        assert error.value.grpc_code == "INVALID_ARGUMENT"
        assert client.model(name).last_push().state == "failed"
    assert fleet.blobs("tenants", "uploads") - blobs == set()
    refused(Code.NOT_FOUND, 404, cause, model=name)


def test_truncated_adapter(fleet, refused, adapter, tmp_path):
    weights = shutil.copytree(adapter, tmp_path / "cut") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    assert_push_refused(fleet, refused, "cut", weights.parent, "truncated")


def test_adapter_of_another_base(fleet, refused, tmp_path):
    other = models.make_base(tmp_path / "other", hidden_size=64)
    folder = models.make_adapter(other, tmp_path / "narrow", seed=1)
    assert_push_refused(fleet, refused, "narrow", folder, "model.layers.0")


def test_adapter_past_the_largest_rank(fleet, refused, base, tmp_path):
    folder = models.make_adapter(base, tmp_path, seed=1, rank=65)
    assert_push_refused(fleet, refused, "wide", folder, "max_rank is 64")


def test_a_refused_push_leaves_the_current_version_serving(client, tmp_path):
    (tmp_path / "adapter_model.safetensors").write_bytes(b"")
    with pytest.raises(lorafleet.AdapterRefusedError):
        client.model("support").push(tmp_path)
    assert client.model("support").complete([5], max_tokens=1).model == "support@1"


@pytest.mark.parametrize(("seed", "cause"), [(201, "truncated or damaged"), (202, "missing")])
def test_damaged_blob_fails_until_pushed_again(fleet, client, refused, base, tmp_path, seed, cause):
    model, folder = client.model(f"damaged-{seed}"), models.make_adapter(base, tmp_path, seed)
    blob = fleet.data_dir / "blobs/tenants/default" / model.push(folder).digest
    if cause == "missing":
        blob.unlink()
    else:
        blob.write_bytes(blob.read_bytes()[:-1000])
    refused(Code.DATA_LOSS, 500, cause, model=f"damaged-{seed}")

    assert model.push(folder).number == 1
    expected = models.greedy(models.load_peft(base, folder), [5, 6], 4).token_ids
    assert model.complete([5, 6], max_tokens=4, temperature=0).token_ids == expected


@pytest.mark.parametrize(
    ("name", "files", "chunks", "cause"),
    [
        ("a:b", {"a": 1}, [b"x"], "cannot be an adapter's name"),
        ("tiny", {"a": 1}, [b"x"], "a base model's id"),
        ("raw", {}, [], "either files or a uri"),
        ("raw", {"a": 5}, [b"x"], "ended after 1 of the 5 bytes"),
        ("raw", {"a": 1}, [b"xx"], "more bytes"),
        ("raw", {"a": 1}, [b"x", b"x"], "more bytes"),
        ("raw", {"../a": 1}, [b"x"], "relative to the adapter's folder"),
        ("raw", {"/a": 1}, [b"x"], "relative to the adapter's folder"),
        ("raw", {"a": 1, "a/b": 1}, [b"x", b"x"], "one path twice"),
        ("raw", {"a": 1 << 40}, [], "the limits are"),
    ],
)
def test_bad_upload(fleet, name, files, chunks, cause):
    listing = [{"path": path, "size_bytes": size} for path, size in files.items()]
    messages = [adapters_pb2.PushAdapterRequest(header={"name": name, "files": listing})]
    messages += [adapters_pb2.PushAdapterRequest(chunk=chunk) for chunk in chunks]
    with grpc.insecure_channel(fleet.address) as channel, pytest.raises(grpc.RpcError) as error:
        adapters_pb2_grpc.AdapterServiceStub(channel).PushAdapter(
            iter(messages), metadata=[("authorization", f"Bearer {fleet.key}")]
        )
    assert error.value.code() == Code.INVALID_ARGUMENT
    assert cause in error.value.details()
