"""Reads PEFT's safetensors folders."""

import re
from pathlib import PurePosixPath

import numpy as np

from adapter_store.formats.canonical import Update
from adapter_store.formats.messages import quoted, unsupported
from adapter_store.formats.peft_config import Scaling, read_config, scalings
from adapter_store.formats.peft_keys import Pair, pair_factors
from adapter_store.formats.tensor_file import TensorFile
from adapter_store.formats.upload import Upload
from adapter_store.records import Base
from lorafleet.errors import AdapterRefusedError

QUANTISATION_SUFFIX = re.compile(r"(-(unsloth|bnb|[48]bit|int[48]|fp8|gptq|awq))+$")


def read_updates(upload: Upload, weights: PurePosixPath, base: Base) -> dict[str, Update]:
    if weights.match("adapter_model-*"):
        remedy = "Save it as one adapter_model.safetensors."
        raise unsupported("sharded weights", quoted(str(weights)), remedy)
    config = read_config(upload, weights.parent)
    tensors = TensorFile(upload.use(weights))
    pairs = pair_factors(tensors.keys, base)
    scaling = scalings(config, (pair.saved_path for pair in pairs.values()), upload)
    for path, pair in pairs.items():
        _check_shapes(tensors, pair, scaling[pair.saved_path].rank, base, path)

    trained_on = config.base_model_name_or_path
    if trained_on and _model_name(trained_on) not in (_model_name(base.id), base.commit):
        upload.warnings.append(
            f"The adapter names {quoted(trained_on)} as its base, not {base.id}. Its shapes fit, "
            "but it answers as trained only if the two have the same weights."
        )
    return {path: _fold(tensors, pair, scaling[pair.saved_path]) for path, pair in pairs.items()}


def _check_shapes(tensors: TensorFile, pair: Pair, rank: int, base: Base, path: str) -> None:
    outputs, inputs = base.modules[path].shape
    for key, expected, width_axis in [(pair.a, (rank, inputs), 1), (pair.b, (outputs, rank), 0)]:
        shape = tensors.shape(key)
        found = f"The tensor {quoted(key)} has the shape {quoted(list(shape))}"
        if len(shape) != 2 or 0 in shape:
            raise AdapterRefusedError(
                f"{found}, as in a ZeRO-3 or FSDP save that was not gathered. Gather the weights "
                "and save again."
            )
        if shape[width_axis] != expected[width_axis]:
            raise AdapterRefusedError(
                f"{found}, but {base.id} needs {list(expected)}. Push the adapter to the base it "
                "was trained on."
            )
        if shape != expected:
            raise AdapterRefusedError(
                f"{found}, but adapter_config.json gives it rank {rank}, so its scale is in doubt. "
                "Push the config that was saved with these weights."
            )


def _fold(tensors: TensorFile, pair: Pair, scaling: Scaling) -> Update:
    b = tensors.read(pair.b)
    with np.errstate(over="ignore", invalid="ignore"):
        b *= np.float32(scaling.scale)
    if not np.isfinite(b).all():
        raise AdapterRefusedError(
            f"The tensor {quoted(pair.b)} overflows float32 at the scale {scaling.scale:g}. "
            "Check lora_alpha in adapter_config.json."
        )
    return Update(a=tensors.read(pair.a), b=b)


def _model_name(id_or_path: str) -> str:
    """What stays the same among a model's mirrors, local copies and quantised forms."""
    name = id_or_path.replace("\\", "/").rstrip("/").rpartition("/")[2]
    return QUANTISATION_SUFFIX.sub("", name[-200:].lower())
