"""Reads a YAML file of settings, and refuses what YAML would silently misread."""

from pathlib import Path
from typing import Any

import yaml

from lorafleet.errors import ConfigurationError


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"`{key.value}` is given twice. Is a `-` missing before a list's item?",
                    problem_mark=key.start_mark,
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _integer(loader: _Loader, node: yaml.ScalarNode) -> int | str:
    """YAML takes 0123 for octal, and 1:30 for 90."""
    digits = node.value.lstrip("+-").replace("_", "")
    is_plain = digits == "0" or (digits.isdecimal() and not digits.startswith("0"))
    return loader.construct_yaml_int(node) if is_plain else str(node.value)


_Loader.add_constructor("tag:yaml.org,2002:int", _integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_mapping(file: Path, example: str) -> dict[str, Any]:
    try:
        settings = yaml.load(file.read_bytes(), _Loader)  # as bytes, so that it finds the encoding
    except OSError as error:
        raise ConfigurationError(f"Cannot read {file}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:
        cause = str(error).replace('in "<byte string>", ', "at ")
        raise ConfigurationError(f"{file} is not valid YAML: {cause}") from None
    if not settings or not isinstance(settings, dict):
        raise ConfigurationError(f"{file} must hold a mapping, such as `{example}`.")
    return settings
