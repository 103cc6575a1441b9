"""The default base model, and what tests use where a mirror of the hub withholds it."""

import warnings

import pytest

from lorafleet.errors import LorafleetError
from lorafleet_cluster.config import DEFAULT_MODEL
from lorafleet_deployments.models.files import locate_model

GPT2 = "openai-community/gpt2"
# The default model's layers, which the example adapters must fit.
LAYERS = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


@pytest.fixture(scope="session")
def published_default():
    """Its folder, or None if the hub withholds it. Any other failure to download is an error."""
    try:
        return locate_model(DEFAULT_MODEL)[0]
    except LorafleetError as error:
        if _http_status(error) not in (403, 404):
            raise
    warnings.warn(f"The hub withholds {DEFAULT_MODEL}, so a stand-in was tested.", stacklevel=1)
    return None


@pytest.fixture(scope="session")
def default_model(published_default, tmp_path_factory):
    """Its folder, or that of a model with its layers, random weights and GPT-2's tokenizer."""
    return published_default or _make_stand_in(tmp_path_factory.mktemp("stand-in"))


def _make_stand_in(folder):
    # These are slow to import, and most runs do without.
    from transformers import AutoTokenizer

    from tests.models import CHAT_TEMPLATE, make_base

    tokenizer = AutoTokenizer.from_pretrained(locate_model(GPT2)[0], chat_template=CHAT_TEMPLATE)
    vocabulary = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    make_base(folder, initializer_range=0.02, **LAYERS, **vocabulary)
    tokenizer.save_pretrained(folder)
    return folder


def _http_status(error):
    while error and not hasattr(error, "response"):
        error = error.__cause__
    return error and error.response.status_code
