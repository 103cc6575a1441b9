"""Writes the folder that stands for a GGUF model wherever a base's folder is read.

It has the configuration and the tokenizer in transformers' files, and links to the GGUF files.
"""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import constants

from lorafleet_deployments.models.gguf import METHOD
from lorafleet_deployments.models.gguf.architectures import translate
from lorafleet_deployments.models.gguf.header import DamagedFileError
from lorafleet_deployments.models.gguf.model import GgufModel, translate_errors
from lorafleet_deployments.models.gguf.source import LINK_PREFIX, linked_files
from lorafleet_deployments.models.gguf.tensors import list_tensors
from lorafleet_deployments.models.gguf.tokenizer import Vocabulary
from lorafleet_deployments.models.stored import PlainTensor, StoredTensor

TORCH_DTYPES = {"F16": "float16", "BF16": "bfloat16"}


def write_folder(files: Sequence[Path]) -> Path:
    """Returns the folder for a model's files, or refuses a model that cannot be served exactly."""
    with translate_errors(str(files[0])):
        contents = _describe(GgufModel(files))
    # It is named by all that it holds, so no process ever finds one that is out of date.
    name = hashlib.sha256(json.dumps([contents, list(map(str, files))]).encode()).hexdigest()[:32]
    try:
        return _publish(Path(constants.HF_ASSETS_CACHE, "lorafleet", "gguf", name), contents, files)
    except OSError:  # the hub's cache may be read-only
        return _publish(Path(tempfile.mkdtemp(prefix="lorafleet-gguf-"), name), contents, files)


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Returns the tensors of the model that a folder stands for."""
    files = linked_files(folder)
    with translate_errors(str(files[0].resolve())):
        model = GgufModel(files)
        return list_tensors(model, translate(model))


def _describe(model: GgufModel) -> dict[str, str]:
    translation = translate(model)
    tensors, vocabulary = list_tensors(model, translation).values(), Vocabulary(model)
    config = translation.config | vocabulary.special_ids()
    if len(vocabulary) > translation.config["vocab_size"]:
        raise DamagedFileError("it has more tokens than its embedding has rows")
    if all(isinstance(tensor, PlainTensor) for tensor in tensors):
        config["dtype"] = TORCH_DTYPES.get(model.tensors["token_embd.weight"].type.name, "float32")
    else:
        config["quantization_config"] = {"quant_method": METHOD}
    return {
        "config.json": json.dumps(config, indent=2),
        "generation_config.json": json.dumps(vocabulary.generation_config(), indent=2),
        "tokenizer_config.json": json.dumps(vocabulary.tokenizer_config(), indent=2),
        "tokenizer.json": vocabulary.tokenizer().to_str(),
    }


def _publish(folder: Path, contents: dict[str, str], files: Sequence[Path]) -> Path:
    """Puts each file in its place in one step, since other processes may be reading them."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        for name, text in contents.items():
            Path(scratch, name).write_bytes(text.encode())
        for number, file in enumerate(files, 1):
            Path(scratch, f"{LINK_PREFIX}{number:05}.gguf").symlink_to(file)
        for file in list(Path(scratch).iterdir()):
            file.replace(folder / file.name)
    return folder
