"""The fleet's configuration: a YAML file, with the command line's flags laid over it."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import Field, ValidationError, model_validator

from cluster.validation import explain
from deployments.settings import BaseSource, Settings
from lorafleet.errors import ConfigurationError
from lorafleet.local import default_data_dir

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Port = Annotated[int, Field(ge=1, le=65535)]


class FleetConfig(Settings):
    bases: tuple[BaseSource, ...] = Field(min_length=1)
    grpc_port: Port = 50051
    http_port: Port = 8080
    data_dir: Path = Field(default_factory=default_data_dir)

    @model_validator(mode="after")
    def _no_repeats(self) -> Self:
        if self.grpc_port == self.http_port:
            raise ValueError("grpc_port and http_port must differ")
        for kind, names in [
            ("bases have the id", [base.id for base in self.bases]),
            ("pools have the name", [pool.name for base in self.bases for pool in base.pools]),
        ]:
            name, count = Counter(names).most_common(1)[0]
            if count > 1:
                raise ValueError(f"{count} {kind} {name!r}; give each its own")
        return self


def load(
    file: Path | None, model: str | None, pool_flags: dict[str, Any], fleet_flags: dict[str, Any]
) -> FleetConfig:
    """Flags that were not given are None. A pool's flags apply to every pool."""
    settings = _read(file) if file else {}
    if model and "bases" in settings:
        raise ConfigurationError(f"{file} already names the bases. Leave out --model.")
    settings.setdefault("bases", [{"model": model or DEFAULT_MODEL}])
    try:
        config = FleetConfig.model_validate(settings | _given(fleet_flags))
        flagged = config.model_dump(exclude_unset=True)
        for base in flagged["bases"]:
            base["pools"] = [pool | _given(pool_flags) for pool in base.get("pools", [{}])]
        return FleetConfig.model_validate(flagged)
    except ValidationError as error:
        raise ConfigurationError(f"The configuration is not valid. {explain(error)}") from None


def _read(file: Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(file.read_bytes())  # as bytes, so that YAML finds the encoding
    except OSError as error:
        raise ConfigurationError(f"Cannot read {file}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise ConfigurationError(f"{file} is not valid YAML: {error}") from None
    if not isinstance(settings, dict | None):
        raise ConfigurationError(f"{file} must hold a mapping, such as `bases: [{{model: ...}}]`.")
    return settings or {}


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}
