import grpc
import pytest

import lorafleet
from tests.certificates import make_certificate
from tests.sdk.scripted import serving


def status(client):
    return client.status()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def secure(files, no_ambient_fleet, monkeypatch):
    certificate, key = (file.read_bytes() for file in files)
    with serving(grpc.ssl_server_credentials([(key, certificate)])) as fleet:
        monkeypatch.setenv("LORAFLEET_ADDRESS", fleet.address)
        yield fleet


async def test_a_file_of_roots_serves_calls_and_uploads(secure, ask, files, folder):
    assert (await ask(lambda c: c.model("a").push(folder), tls=files[0])).number == 1
    await ask(status, address=secure.address.replace("127.0.0.1", "localhost"), tls=str(files[0]))


async def test_the_environment_names_a_file_or_the_systems_roots(secure, ask, files, monkeypatch):
    monkeypatch.setenv("LORAFLEET_TLS", str(files[0]))
    await ask(status)
    monkeypatch.setenv("LORAFLEET_TLS", "true")
    monkeypatch.setenv("SSL_CERT_FILE", str(files[0]))
    await ask(status)


async def test_an_untrusted_certificate_is_named(secure, ask):
    with pytest.raises(lorafleet.ConfigurationError, match=r"not trusted.*LORAFLEET_TLS"):
        await ask(status, tls=True)


async def test_plain_against_tls_suggests_tls(secure, ask):
    with pytest.raises(lorafleet.UnavailableError, match="If it uses TLS"):
        await ask(status)


async def test_tls_against_plain_suggests_plain(scripted, ask, monkeypatch):
    monkeypatch.setenv("LORAFLEET_TLS", "true")
    with pytest.raises(lorafleet.LorafleetError, match=r"not (speak|use) TLS"):
        await ask(status)
    await ask(status, tls=False)
    monkeypatch.setenv("LORAFLEET_TLS", "false")
    await ask(status)


def test_a_missing_or_damaged_file_is_refused_at_once(files, tmp_path):
    file = tmp_path / "ca.pem"
    with pytest.raises(lorafleet.InvalidRequestError, match=r"Cannot read .*ca\.pem"):
        lorafleet.Client(tls=file)
    for content in (b"", files[0].read_bytes()[:300], files[1].read_bytes()):
        file.write_bytes(content)
        with pytest.raises(lorafleet.InvalidRequestError, match="damaged or holds no certificate"):
            lorafleet.Client(tls=file)
