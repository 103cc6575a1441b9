"""Opens a model's GGUF files as one, and checks each setting as it is read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.models.gguf.header import (
    DamagedFileError,
    TensorEntry,
    UnsupportedFileError,
    read_header,
)
from lorafleet_store.names import quoted

REQUIRED: Any = object()
_validator = cache(TypeAdapter[Any])


class GgufModel:
    """A model's settings, which its first file has, and the tensors of all its files."""

    def __init__(self, files: Sequence[Path]) -> None:
        headers = [read_header(file) for file in files]
        self._settings = {key: _as_written(value) for key, value in headers[0].settings.items()}
        self._unread = set(self._settings)
        self.tensors: dict[str, TensorEntry] = {
            name: entry for header in headers for name, entry in header.tensors.items()
        }
        if (count := self.get("split.count", int, 0) or 1) != len(files):
            raise UnsupportedFileError(
                f"it is one of {count} parts. Keep them in one folder, under the names that "
                f"llama.cpp gave them, which end like -00001-of-{count:05}.gguf"
            )
        numbers = [header.settings.get("split.no", 0) for header in headers]
        total = sum(len(header.tensors) for header in headers)
        is_whole = self.get("split.tensors.count", int, total) == total == len(self.tensors)
        if numbers != list(range(count)) or not is_whole:
            raise DamagedFileError("its parts do not belong together")
        if (kind := self.get("general.type", str, "model")) != "model":
            remedy = " Push it to a base" if kind == "adapter" else " Name the model's own file"
            raise UnsupportedFileError(f"it is no model: its type is {quoted(kind)}.{remedy}")
        self.architecture: str = self.get("general.architecture", str)

    def get(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        """Returns a setting, which must be of this type."""
        self._unread.discard(key)
        if key not in self._settings:
            if default is REQUIRED:
                raise DamagedFileError(f"it lacks the setting {key}")
            return default
        try:
            return _validator(kind).validate_python(self._settings[key], strict=True)
        except ValidationError:
            raise self.unsupported(key) from None

    def own(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        """Like `get`, for a setting whose key begins with the architecture's name."""
        return self.get(f"{self.architecture}.{key}", kind, default)

    def expect(self, key: str, value: Any) -> None:
        """Refuses any other value of one of the architecture's settings."""
        if self.own(key, type(value), value) != value:
            raise self.unsupported(f"{self.architecture}.{key}")

    def refuse_unread(self) -> None:
        """Refuses a setting of the architecture that nothing has read, and so none would apply."""
        if keys := [key for key in self._unread if key.startswith(f"{self.architecture}.")]:
            raise self.unsupported(min(keys))

    def unsupported(self, key: str) -> UnsupportedFileError:
        return UnsupportedFileError(
            f"it sets {quoted(key)} to {quoted(self._settings[key])}, which is not supported"
        )


def _as_written(value: Any) -> Any:
    """Returns a float32 as its shortest decimal, which is what the model's author wrote."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


@contextmanager
def translate_errors(name: str) -> Iterator[None]:
    """Turns a fault of a model's files into the error that its operator sees."""
    try:
        yield
    except DamagedFileError as error:
        raise ConfigurationError(
            f"The GGUF file {name} is truncated or damaged: {error}. Download or convert it again."
        ) from error
    except (UnsupportedFileError, OSError) as error:
        raise ConfigurationError(f"The GGUF file {name} cannot be served: {error}.") from error
