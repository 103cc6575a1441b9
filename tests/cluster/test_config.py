import pytest

from cluster.config import DEFAULT_MODEL, load
from lorafleet.errors import ConfigurationError

FILE = "# café\ngrpc_port: 1\nbases:\n- model: a/b\n  pools:\n  - {slots: 2, host_cache: 1GiB}\n"


def load_text(tmp_path, text, encoding="utf-8", model=None, **pool_flags):
    (tmp_path / "fleet.yaml").write_bytes(text.encode(encoding))
    return load(tmp_path / "fleet.yaml", model, pool_flags, {"http_port": 2, "grpc_port": None})


def test_no_file_and_no_flags():
    (base,) = load(None, None, {"slots": None}, {}).bases
    assert (base.id, len(base.pools)) == (DEFAULT_MODEL, 1)


def test_a_folder_is_named_after_its_last_part(tmp_path, monkeypatch):
    (tmp_path / "tiny").mkdir()
    monkeypatch.chdir(tmp_path)
    (base,) = load(None, "./tiny/", {}, {}).bases
    assert (base.id, base.model) == ("tiny", str(tmp_path / "tiny"))


def test_flags_override_the_file(tmp_path):
    config = load_text(tmp_path, FILE, slots=8, replicas=None)
    (pool,) = config.bases[0].pools
    assert (config.grpc_port, config.http_port, pool.slots, pool.host_cache) == (1, 2, 8, 1 << 30)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    assert load_text(tmp_path, FILE.replace("\n", "\r\n"), encoding) == load_text(tmp_path, FILE)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (FILE.replace("slots", "slot"), "pools.0.slot: Not supported"),
        (FILE.replace("slots: 2", "slots: 0"), "slots: Input should be greater than 0"),
        ("bases: [{model: a/b}, {model: a/b}]", "2 bases have the id 'a/b'"),
        ("bases: [{model: a/b, pools: [{name: x}, {name: x}]}]", "2 pools have the name 'x'"),
        ("grpc_port: 2", "must differ"),
        ("bases: [", "not valid YAML"),
        ("- a", "must hold a mapping"),
    ],
)
def test_mistakes_are_named(tmp_path, text, cause):
    with pytest.raises(ConfigurationError, match=cause):
        load_text(tmp_path, text)


def test_a_model_flag_does_not_silently_lose_to_the_file(tmp_path):
    with pytest.raises(ConfigurationError, match="Leave out --model"):
        load_text(tmp_path, FILE, model="c/d")
