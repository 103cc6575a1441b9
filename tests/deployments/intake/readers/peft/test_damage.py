"""Whatever happens to PEFT's files, reading them gives a refusal or what an engine can take."""

import io
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.engines.checks import checked_updates
from lorafleet_deployments.intake.readers.peft_config import PeftConfig

pytestmark = pytest.mark.slow

SEEDED = settings(max_examples=150, derandomize=True, database=None, deadline=None)
CONFIG = {"peft_type": "LORA", "r": 2}
MODULE = "base_model.model.model.layers.0.self_attn.q_proj"
PAIR = {
    f"{MODULE}.lora_A.weight": np.ones((2, 128), "f4"),
    f"{MODULE}.lora_B.weight": np.ones((128, 2), "f4"),
}

WORDS = st.sampled_from(["", "q_proj", "embed_tokens", "nblocks", "target_modules_bd_a", "pissa"])
SCALARS = st.none() | st.booleans() | st.integers(-1, 400) | st.floats() | WORDS
VALUES = st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(WORDS, v), max_leaves=3)
SETTINGS = st.dictionaries(st.sampled_from(sorted(PeftConfig.model_fields)), VALUES, max_size=2)
MODULES = [MODULE, "model.embed_tokens", "lm_head", "model.norm", "layers.0.self_attn.qkv_proj"]
ENDINGS = [
    *("lora_A.weight", "lora_B.weight", "lora_B.bias", "lora_embedding_A", "lora_embedding_B"),
    *("lora_magnitude_vector", "lora_diag", "token_adapter.trainable_tokens_delta"),
    *("weight", "bias", "base_layer.weight", "modules_to_save.default.weight"),
]
KEYS = st.builds("{}.{}".format, st.sampled_from(MODULES), st.sampled_from(ENDINGS))
SHAPES = st.lists(st.sampled_from([128, 2, 320, 0, 1, 322]), max_size=2)
EDITS = st.lists(st.tuples(st.integers(-600, 600), st.binary(min_size=1, max_size=4)), max_size=3)


@pytest.fixture(scope="module")
def assert_sound_or_refused(reader, tmp_path_factory):
    folder = tmp_path_factory.mktemp("damaged")

    def check(weights, config):
        (folder / "adapter_model.bin").write_bytes(weights)
        (folder / "adapter_config.json").write_text(json.dumps(config))
        try:
            adapter, message = reader.read(folder).adapter, ""
        except AdapterRefusedError as error:
            adapter, message = None, str(error)
        assert str(folder) not in message
        for _, update in checked_updates(adapter, reader.base.modules) if adapter else ():
            assert all(np.isfinite(t).all() for t in vars(update).values() if t is not None)

    return check


@SEEDED
@given(changes=SETTINGS)
def test_changed_settings(assert_sound_or_refused, changes):
    assert_sound_or_refused(save(PAIR), CONFIG | changes)


@settings(SEEDED, max_examples=300)
@given(shapes=st.dictionaries(KEYS, SHAPES, max_size=2))
def test_changed_tensors(assert_sound_or_refused, shapes):
    tensors = PAIR | {key: np.ones(shape, "f4") for key, shape in shapes.items()}
    assert_sound_or_refused(save(tensors), CONFIG | {"trainable_token_indices": [3, 321]})


def pickled(**options):
    torch.save({k: torch.from_numpy(t) for k, t in PAIR.items()}, file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.mark.parametrize("container", ["safetensors", "zipped pickle", "old pickle"])
@SEEDED
@given(edits=EDITS, kept=st.just(1) | st.floats(0, 1))
def test_changed_bytes(assert_sound_or_refused, container, edits, kept):
    is_zip = container == "zipped pickle"
    data = bytearray(
        save(PAIR) if container == "safetensors" else pickled(_use_new_zipfile_serialization=is_zip)
    )
    for position, new in edits:
        start = position % len(data)
        data[start : start + len(new)] = new
    assert_sound_or_refused(data[: int(kept * len(data))], CONFIG)
