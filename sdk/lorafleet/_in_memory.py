"""Makes the files that PEFT's `save_pretrained` would write, from a model or a state dict."""

import json
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from lorafleet._convert import encoding
from lorafleet._safetensors import SafetensorsStream, check_not_sharded
from lorafleet.adapter_files import ADAPTER_CONFIG, MODEL_CONFIG, with_companions
from lorafleet.errors import InvalidRequestError
from lorafleet.types import AdapterConfig, Tokenizer

WEIGHTS = "adapter_model.safetensors"
_WRAPPED = ("module", "_orig_mod")  # the only child of DDP's wrapper, and of torch.compile's
_READING = threading.Lock()  # a model, whose config is changed meanwhile


@dataclass(frozen=True)
class MemoryOptions:
    """The arguments that only a push from memory takes."""

    config: AdapterConfig | None = None
    adapter_name: str | None = None
    tokenizer: Tokenizer | None = None


class BytesStream:
    """The size and the bytes of a small file."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.size_bytes = len(data)

    def chunks(self, chunk_bytes: int) -> Iterator[bytes]:
        return (self._data[at : at + chunk_bytes] for at in range(0, self.size_bytes, chunk_bytes))


@dataclass(frozen=True)
class MemoryAdapter:
    files: dict[str, BytesStream | SafetensorsStream]  # by name
    unchecked_vocab_size: int = 0  # the model's, if only the fleet can tell whether it is resized


def read_adapter(source: object, options: MemoryOptions) -> MemoryAdapter:
    """Returns what to send. A state dict needs a config, and a model has its own."""
    if isinstance(source, Mapping):
        if options.adapter_name is not None:
            raise InvalidRequestError("A state dict is one adapter's. Leave adapter_name out.")
        tensors, settings, unchecked = source, _settings(options.config), 0
    else:
        model = _unwrap(source)
        if options.config is not None:
            raise InvalidRequestError("A PEFT model has its own config. Leave config out.")
        with _READING:
            name = _choose_adapter(model, options.adapter_name)
            tensors, settings, unchecked = _read_model(model, name)
    with encoding("the config"):
        config = json.dumps(dict(settings), default=_set_to_list).encode()
    texts = {ADAPTER_CONFIG: config} | _tokenizer_files(options.tokenizer)
    streams = {name: BytesStream(data) for name, data in texts.items()}
    return MemoryAdapter({**streams, WEIGHTS: SafetensorsStream(tensors)}, unchecked)


def _tokenizer_files(tokenizer: Tokenizer | None) -> dict[str, bytes]:
    """Returns those of its saved files that the fleet reads. They hold its chat templates too."""
    if tokenizer is None:
        return {}
    if not hasattr(tokenizer, "save_pretrained"):
        raise InvalidRequestError(
            f"tokenizer must be one of transformers', not a {type(tokenizer).__name__}.",
            param="tokenizer",
        )
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        saved = {PurePosixPath(f.relative_to(folder).as_posix()) for f in Path(folder).rglob("*")}
        wanted = sorted(saved & with_companions(PurePosixPath(WEIGHTS), saved))
        return {str(file): Path(folder, file).read_bytes() for file in wanted}


def _settings(config: Any) -> Mapping[str, Any]:
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, Mapping):
        raise InvalidRequestError(
            "A state dict needs its config: a LoraConfig, or a dict as in adapter_config.json.",
            param="config",
        )
    return settings


def _unwrap(model: Any) -> Any:
    """Returns the model that has the adapters. Wrappers forward attributes, so children tell."""
    while len(children := getattr(model, "_modules", {})) == 1 and children.keys() <= {*_WRAPPED}:
        [model] = children.values()
    if hasattr(model, "named_parameters"):
        # On a sharded model PEFT waits for the other ranks, which are not pushing.
        for name, parameter in model.named_parameters():
            check_not_sharded(name, parameter)
    if not isinstance(getattr(model, "peft_config", None), Mapping) or "peft" not in sys.modules:
        raise InvalidRequestError(
            f"Cannot push this {type(model).__name__}. Give a path, an address, a model that has a "
            "PEFT adapter, or a state dict with its config."
        )
    return model


def _choose_adapter(model: Any, name: str | None) -> str:
    """Returns the adapter that is named, or else the model's only one, or its only active one."""
    names = list(model.peft_config)
    if name is None:
        active = names if len(names) == 1 else getattr(model, "active_adapters", names)
        active = active() if callable(active) else active  # in transformers it is a method
        if len(active) == 1:
            return str(active[0])
    elif name in names:
        return name
    wrong = "no single active adapter" if name is None else f"no adapter {name!r}"
    raise InvalidRequestError(
        f"The model has {wrong}. Give one of {names} as adapter_name.", param="adapter_name"
    )


def _read_model(model: Any, name: str) -> tuple[Mapping[str, Any], Mapping[str, Any], int]:
    """Returns an adapter's tensors, its settings, and the vocabulary's size if that is unchecked.

    The model's own PEFT knows which tensors are the adapter's.
    """
    settings = dict(_settings(model.peft_config[name]))
    # The fleet checks the base by this. `add_adapter` leaves it for `save_pretrained` to fill in.
    base = settings.get("base_model_name_or_path") or getattr(model, "name_or_path", None) or None
    size = _vocab_size(getattr(model, "config", None))
    base_size = _saved_vocab_size(model.config, base) if size and base else 0
    with _base_unnamed(model.peft_config[name]):
        tensors = sys.modules["peft"].get_peft_model_state_dict(
            model,
            adapter_name=name,
            save_embedding_layers=True if base_size not in (0, size) else "auto",
        )
    return tensors, settings | {"base_model_name_or_path": base}, 0 if base_size else size


def _vocab_size(config: Any) -> int:
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    return getattr(text, "vocab_size", None) or 0


def _saved_vocab_size(config: Any, base: str) -> int:
    """Returns the base's by its folder or the hub's cache, or 0 if neither has its config."""
    with suppress(OSError, ValueError, AttributeError):
        file = Path(base, MODEL_CONFIG)
        if not file.is_file():  # from_pretrained may use the network even with local_files_only
            file = sys.modules["huggingface_hub"].try_to_load_from_cache(base, MODEL_CONFIG)
        if isinstance(file, str | Path):
            return _vocab_size(type(config).from_json_file(file))
    return 0


@contextmanager
def _base_unnamed(peft_config: Any) -> Iterator[None]:
    """Keeps PEFT from asking the hub for the base's config, which no argument of its own does."""
    base, peft_config.base_model_name_or_path = peft_config.base_model_name_or_path, None
    try:
        yield
    finally:
        peft_config.base_model_name_or_path = base


def _set_to_list(value: object) -> list[Any]:
    if not isinstance(value, set | frozenset):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return sorted(value)
