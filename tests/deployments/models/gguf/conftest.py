import pytest

from lorafleet_deployments.models.files import locate_model
from tests.gguf_bases import make_llama, write_gguf


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The settings and the tensors of a model."""
    return make_llama(tmp_path_factory.mktemp("twin"))


@pytest.fixture
def write(llama, tmp_path, gguf_folders):
    """Writes the model with these changes."""

    def write(settings=None, tensors=None, name="tiny.gguf", **options):
        (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        return write_gguf(file, llama[0] | (settings or {}), llama[1] | (tensors or {}), **options)

    return write


@pytest.fixture
def locate(write):
    return lambda *changes: locate_model(str(write(*changes)))[0]
