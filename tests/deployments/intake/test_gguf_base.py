"""Adapters that are pushed to a GGUF base."""

from dataclasses import replace

import pytest

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.metadata.base_check import model_mismatch
from lorafleet_deployments.intake.parsed_adapter import ParsedAdapter
from lorafleet_deployments.models.files import locate_model
from tests.deployments.intake.answers import assert_answers_as, logits, pull, tuned
from tests.deployments.intake.conftest import BASE
from tests.gguf_bases import make_llama, write_gguf


@pytest.fixture
def pair(make_reader, tmp_path, gguf_folders):
    """Readers for a GGUF base and for its dequantized twin."""
    file = write_gguf(tmp_path / "tiny.gguf", *make_llama(tmp_path / "twin"))
    quantized = make_reader("tiny-Q4_K_M", locate_model(str(file))[0])
    return quantized, replace(quantized, base_folder=tmp_path / "twin")


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_it_folds_against_the_dequantized_weights(pair, tmp_path, settings):
    quantized, twin = pair
    expected = logits(tuned(twin, tmp_path / "peft", **settings))
    with pytest.raises(AdapterRefusedError, match="not this quantized GGUF file"):
        quantized.read(tmp_path / "peft")
    reading = quantized.read(tmp_path / "peft", accept=("other-base",))
    assert_answers_as(expected, twin, reading.adapter)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["gguf", "peft"])
def test_a_pulled_adapter_is_taken_back(pair, tmp_path, format):
    quantized, twin = pair
    expected = logits(tuned(twin, tmp_path / "peft"))
    reading = quantized.read(tmp_path / "peft", accept=("other-base",))
    pulled = pull(format, quantized, reading, tmp_path / "pulled")
    assert_answers_as(expected, twin, quantized.read(pulled).adapter)


@pytest.mark.parametrize(
    ("base_id", "names", "trained_on", "is_same"),
    [
        ("Tiny", ["/models/Tiny.gguf"], "acme/Tiny", False),
        ("Tiny", ["/models/Tiny.gguf"], "/models/Tiny", False),
        ("Tiny", ["/models/Tiny.gguf"], "/models/Tiny.gguf", True),
        ("acme/Tiny", ["/models/Tiny.gguf", "acme/Tiny"], "acme/Tiny", False),
        ("chat", ["acme/Tiny-GGUF:Q8_0"], "acme/Tiny-GGUF:Q4_K_M", False),
        ("chat", ["acme/Tiny-GGUF:Q8_0"], "acme/Tiny-GGUF", False),
        ("chat", ["acme/Tiny-GGUF:Q8_0", "acme/Tiny-GGUF"], "acme/Tiny-GGUF", True),
        ("chat", ["acme/Tiny-GGUF:Q8_0"], "acme/Tiny-GGUF:Q8_0", True),
    ],
)
def test_only_the_file_s_own_name_shows_the_same_base(base_id, names, trained_on, is_same):
    base = BASE.model_copy(update={"id": base_id, "quantization": "gguf"})
    assert (model_mismatch(ParsedAdapter("PEFT", {}, trained_on), base, names, []) == []) == is_same
