"""An adapter's life: push, version, list, delete."""

import shutil

import grpc
import pytest

import lorafleet
from lorafleet.v1 import adapters_pb2, adapters_pb2_grpc
from tests import models
from tests.fleet import wait_until

pytestmark = pytest.mark.slow

PROMPT = [9, 8, 7]


def tokens(model):
    return model.complete(PROMPT, max_tokens=8, temperature=0, ignore_eos=True).token_ids


def pefts_tokens(base, folder):
    return models.greedy(models.load_peft(base, folder), PROMPT, 8).token_ids


def test_a_name_follows_its_pushes_and_versions_stay(client, base, tmp_path):
    one, two = (models.make_adapter(base, tmp_path / str(seed), seed) for seed in (301, 302))
    model = client.model("releases")
    assert model.push(one).number == 1
    assert tokens(model) == pefts_tokens(base, one)
    assert model.push(two).number == 2
    assert tokens(model) == pefts_tokens(base, two)
    assert tokens(client.model("releases@1")) == pefts_tokens(base, one)

    assert model.push(one).number == 1
    assert tokens(model) == pefts_tokens(base, one)
    assert [version.number for version in model.get().versions] == [1, 2]

    model.delete()
    for gone in (lambda: tokens(model), model.get, model.delete):
        with pytest.raises(lorafleet.NotFoundError):
            gone()
    assert model.push(two).number == 3


def test_push_from_the_hub(client):
    version = client.model("from-hub").push("hf://acme/support")
    assert version.digest == client.model("support").get().current.digest


def test_push_cannot_name_the_servers_disk(fleet, adapter):
    header = {"name": "local", "uri": f"file://{adapter}"}
    with grpc.insecure_channel(fleet.address) as channel, pytest.raises(grpc.RpcError) as error:
        adapters_pb2_grpc.AdapterServiceStub(channel).PushAdapter(
            iter([adapters_pb2.PushAdapterRequest(header=header)]),
            metadata=[("authorization", f"Bearer {fleet.key}")],
        )
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "hf://" in error.value.details()


def test_a_push_outlives_its_client(fleet, client):
    def state():
        try:
            return client.model("abandoned").last_push().state
        except lorafleet.NotFoundError:
            return None

    header = {"name": "abandoned", "uri": "hf://acme/support"}
    with grpc.insecure_channel(fleet.address) as channel:
        call = adapters_pb2_grpc.AdapterServiceStub(channel).PushAdapter.future(
            iter([adapters_pb2.PushAdapterRequest(header=header)]),
            metadata=[("authorization", f"Bearer {fleet.key}")],
        )
        wait_until(state)
        call.cancel()
    wait_until(lambda: state() == "succeeded")
    assert tokens(client.model("abandoned")) == tokens(client.model("support"))


def test_tenants_share_nothing(fleet, client, adapter):
    expected = tokens(client.model("support"))  # which makes it hot
    with fleet.new_tenant("rival") as rival:
        assert list(rival.adapters()) == []
        support = rival.model("support")
        for call in (lambda: tokens(support), support.get, support.last_push, support.delete):
            with pytest.raises(lorafleet.NotFoundError):
                call()
        with pytest.raises(lorafleet.PermissionDeniedError):
            rival.status()

        assert support.push(adapter).digest != client.model("support").get().current.digest
        assert support.complete(PROMPT, max_tokens=1).served.tier == "store"
        support.delete()
    assert tokens(client.model("support")) == expected


def test_the_cli(fleet, base, tmp_path):
    pushed = fleet.cli("push", "by-cli", models.make_adapter(base, tmp_path / "good", seed=303))
    assert (pushed.returncode, "by-cli@1" in pushed.stdout) == (0, True), pushed.stderr
    assert fleet.cli("chat", "by-cli", "Hello", "--max-tokens", 4).returncode == 0
    assert "by-cli" in fleet.cli("adapters").stdout
    wait_until(lambda: "by-cli@1" in fleet.cli("status").stdout)

    (tmp_path / "adapter_model.bin").write_bytes(b"\x80\x02}q\x00.")
    refused = fleet.cli("push", "pickled", tmp_path)
    assert (refused.returncode, "damaged" in refused.stderr) == (1, True), refused.stderr


def test_a_refusal_leaves_nothing_stored(fleet, client, adapter, tmp_path):
    def blobs():
        return fleet.blobs("tenants", "uploads")

    folder, before = shutil.copytree(adapter, tmp_path / "adapter"), blobs()
    (folder / "chat_template.jinja").write_text("{% never closed")
    with pytest.raises(lorafleet.AdapterRefusedError, match="template"):
        client.model("broken").push(folder)
    assert blobs() - before == set() != before  # other tests' garbage may go meanwhile
    assert "AdapterRefusedError" not in fleet.log.read_text()
