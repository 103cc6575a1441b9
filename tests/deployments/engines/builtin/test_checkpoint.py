import pytest

from lorafleet_deployments.engines.builtin.model_runner import read_model
from tests.models import make_base

pytestmark = pytest.mark.slow


def test_a_stray_file_beside_the_weights_is_not_read(tmp_path):
    folder = make_base(tmp_path)
    (folder / "consolidated.safetensors").write_text("cut short")
    assert read_model(folder, "eager").config.model_type == "llama"
