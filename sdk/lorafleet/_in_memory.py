"""Makes the files that PEFT's `save_pretrained` would write, from a model or a state dict."""

import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from lorafleet._convert import encoding
from lorafleet._safetensors import SafetensorsStream, check_not_sharded
from lorafleet.adapter_files import ADAPTER_CONFIG
from lorafleet.errors import InvalidRequestError

_WRAPPED = ("module", "_orig_mod")  # the only child of DDP's wrapper, and of torch.compile's


class JsonStream:
    """The size and the bytes of a JSON file."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        with encoding("the config"):
            self._text = json.dumps(dict(settings), default=_set_to_list).encode()
        self.size_bytes = len(self._text)

    def chunks(self, chunk_bytes: int) -> Iterator[bytes]:
        return (self._text[at : at + chunk_bytes] for at in range(0, self.size_bytes, chunk_bytes))


def memory_files(
    source: object, config: object, adapter_name: str | None
) -> dict[str, JsonStream | SafetensorsStream]:
    """Returns an adapter's files by name. A state dict needs `config`, and a model has its own."""
    if isinstance(source, Mapping):
        if adapter_name is not None:
            raise InvalidRequestError("A state dict is one adapter's. Leave adapter_name out.")
        tensors, settings = source, _settings(config)
    else:
        model = _unwrap(source)
        if config is not None:
            raise InvalidRequestError("A PEFT model has its own config. Leave config out.")
        tensors, settings = _read_model(model, _choose_adapter(model, adapter_name))
    return {
        ADAPTER_CONFIG: JsonStream(settings),
        "adapter_model.safetensors": SafetensorsStream(tensors),
    }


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


def _read_model(model: Any, name: str) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Returns an adapter's tensors and settings. The model's own PEFT knows which those are."""
    tensors = sys.modules["peft"].get_peft_model_state_dict(model, adapter_name=name)
    settings = dict(_settings(model.peft_config[name]))
    # The fleet checks the base by this. `add_adapter` leaves it for `save_pretrained` to fill in.
    if settings.get("base_model_name_or_path") is None:
        settings["base_model_name_or_path"] = getattr(model, "name_or_path", None) or None
    return tensors, settings


def _set_to_list(value: object) -> list[Any]:
    if not isinstance(value, set | frozenset):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return sorted(value)
