"""The fleet's configuration: its schema, and loading it from a YAML file and flags."""

import hashlib
import os
import re
import ssl
from collections import Counter
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import Field, PositiveInt, ValidationError, field_validator, model_validator
from redis.connection import parse_url

from lorafleet.errors import ConfigurationError
from lorafleet.local import default_data_dir
from lorafleet_cluster.validation import describe_errors
from lorafleet_deployments.config import BaseSource, Pool, Scaled, Seconds, Settings, Text

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

MIN_REDIS_VERSION = 7  # major version
ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]+)?")
DEFAULT_PORT = re.compile(r"http://.*:80|https://.*:443")

Port = Annotated[int, Field(ge=1, le=65535)]


class TlsConfig(Settings):
    """The `tls` section: the certificate that both of a gateway's ports present."""

    cert_file: Path  # PEM, with any intermediate certificates after it
    key_file: Path

    @field_validator("cert_file", "key_file")
    @classmethod
    def _make_absolute(cls, path: Path) -> Path:
        """Make the path absolute, since gateways may have another working directory.

        Symlinks are not resolved, because a renewal may repoint them.
        """
        return path.expanduser().absolute()

    def fingerprint(self) -> str | None:
        """Return the certificate's SHA-256, or None if this machine does not have the file."""
        try:
            return hashlib.sha256(self.cert_file.read_bytes()).hexdigest()
        except OSError:
            return None

    def check(self) -> None:
        """Reject a certificate and key that a server could not load."""
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.cert_file, self.key_file, password="")  # never prompts
        except OSError as error:
            raise ConfigurationError(
                f"Cannot use {self.cert_file} and {self.key_file} for TLS. Give a PEM certificate "
                f"and its own unencrypted key. ({error.strerror})"
            ) from None


class GatewayConfig(Scaled):
    """The `gateway` section."""

    min_replicas: PositiveInt  # a gateway must be there to take the request that wakes a pool
    startup_s: Seconds = 30
    node_labels: dict[str, Text] = Field({})  # with none, a single gateway runs on the head node
    host: str = "127.0.0.1"
    notice_s: Seconds = 15  # for load balancers to see that a gateway is stopping
    connection_age_s: Seconds = 60  # after which a gRPC client is asked to reconnect
    max_queued: PositiveInt | None = None  # for each base. None: from the size of its pools
    redis_outage_s: Seconds = 300  # how long cached keys and names stay valid without Redis
    cors_origins: tuple[str, ...] = ()  # whose pages may call the HTTP API

    @field_validator("cors_origins")
    @classmethod
    def _are_origins(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        """Refuses what no browser would send, since that would match nothing."""
        for origin in origins:
            if not ORIGIN.fullmatch(origin) or DEFAULT_PORT.fullmatch(origin):
                raise ValueError(
                    f"{origin!r} is no origin. Write it like https://app.example.com, in lower "
                    "case, with no path, wildcard or default port"
                )
        return origins


class IntakeConfig(Settings):
    """The `intake` section."""

    node_labels: dict[str, Text] = Field({})  # with none, it runs on any node


class FleetConfig(Settings):
    """The whole configuration file. docs/serving.md describes each key."""

    bases: tuple[BaseSource, ...] = Field(min_length=1)
    retired_bases: tuple[Text, ...] = ()
    gateway: GatewayConfig = GatewayConfig.model_validate({})
    intake: IntakeConfig = IntakeConfig.model_validate({})
    grpc_port: Port = 50051
    http_port: Port = 8080
    tls: TlsConfig | None = None  # for both ports
    metrics_port: Port | None = None  # for Prometheus, with no key and no TLS
    data_dir: Path = Field(default_factory=default_data_dir)
    redis_url: str | None = Field(None, repr=False)
    blob_store: str | None = None
    blob_options: dict[str, Text] = Field({}, repr=False)
    cache_dir: Path | None = None

    @property
    def pools(self) -> list[Pool]:
        return [pool for base in self.bases for pool in base.pools]

    @field_validator("redis_url")
    @classmethod
    def _check_redis_url(cls, url: str | None) -> str | None:
        try:
            if url is not None:
                parse_url(url)
        except ValueError:  # its own message may quote the password
            raise ValueError(
                "write it as redis://USER:PASSWORD@HOST:6379, or with rediss:// or unix://. "
                "Percent-encode any punctuation in the password"
            ) from None
        return url

    @field_validator("blob_store")
    @classmethod
    def _check_blob_store(cls, store: str | None) -> str | None:
        if store is not None and not re.match("s3://.|gs://.|/", store):
            raise ValueError("give s3://bucket/prefix, gs://bucket/prefix or an absolute path")
        return store

    @model_validator(mode="after")
    def _check_duplicates(self) -> Self:
        if self.grpc_port == self.http_port:
            raise ValueError("grpc_port and http_port must differ")
        if self.metrics_port in (self.grpc_port, self.http_port):
            raise ValueError("metrics_port must differ from grpc_port and http_port")
        if both := {base.id for base in self.bases} & set(self.retired_bases):
            raise ValueError(f"{min(both)!r} is in both bases and retired_bases; keep it in one")
        for kind, names in [
            ("bases have the id", [base.id for base in self.bases]),
            ("pools have the name", [pool.name for pool in self.pools]),
        ]:
            name, count = Counter(names).most_common(1)[0]
            if count > 1:
                raise ValueError(f"{count} {kind} {name!r}; give each its own")
        return self


# Where each model's keys go in the file, in the words of an error message.
SECTIONS: dict[str, type[Settings]] = {
    "at the top level": FleetConfig,
    "in an item of `bases`": BaseSource,
    "in an item of a base's `pools`": Pool,
    "under `gateway`": GatewayConfig,
    "under `intake`": IntakeConfig,
    "under `tls`": TlsConfig,
}


def load_config(
    file: Path | None,
    model: str | None,
    pool_flags: dict[str, Any],
    fleet_flags: dict[str, Any],
    host: str | None = None,
) -> FleetConfig:
    """Read the configuration file, and override it with the command line's flags.

    A flag that was not given is None. `pool_flags` apply to every pool.
    """
    settings = read_yaml_mapping(file, "bases: [{model: ...}]") if file else {}
    if model and "bases" in settings:
        raise ConfigurationError(f"{file} already names the bases. Leave out --model.")
    settings.setdefault("bases", [{"model": model or DEFAULT_MODEL}])
    for base in _mappings(settings["bases"]):
        for pool in _mappings(base.setdefault("pools", [{}])):
            pool.update(_drop_none(pool_flags))
    if host and isinstance(gateway := settings.setdefault("gateway", {}), dict):
        gateway["host"] = host
    return validate_config(settings | _drop_none(fleet_flags))


def validate_config(settings: dict[str, Any]) -> FleetConfig:
    """Validate parsed settings. LORAFLEET_REDIS_URL overrides `redis_url`."""
    secrets = {"redis_url": os.environ.get("LORAFLEET_REDIS_URL") or None}
    try:
        return FleetConfig.model_validate(settings | _drop_none(secrets))
    except ValidationError as error:
        raise ConfigurationError(
            f"The configuration is not valid. {describe_errors(error)}{_suggest_key(error)}"
        ) from None


def _suggest_key(error: ValidationError) -> str:
    """Return a hint for the first unknown key that is a misplaced or misspelt setting."""
    known = {name for kind in SECTIONS.values() for name in kind.model_fields}
    unknown = (str(each["loc"][-1]) for each in error.errors() if each["type"] == "extra_forbidden")
    for key in unknown:
        for name in get_close_matches(key, known, n=1, cutoff=0.8):
            places = (place for place, kind in SECTIONS.items() if name in kind.model_fields)
            return f" `{name}` goes {', or '.join(places)}."
    return ""


def _drop_none(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _mappings(items: Any) -> list[dict[str, Any]]:
    """Return the mappings in a list. Validation reports anything else that is there."""
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def read_yaml_mapping(file: Path, example: str) -> dict[str, Any]:
    """Read a YAML file that holds one mapping. `example` is shown if it holds something else."""
    try:
        settings = yaml.load(
            file.read_bytes(), _StrictLoader
        )  # as bytes, so that it finds the encoding
    except OSError as error:
        raise ConfigurationError(f"Cannot read {file}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:
        cause = str(error).replace('in "<byte string>", ', "at ")
        raise ConfigurationError(f"{file} is not valid YAML: {cause}") from None
    if not settings or not isinstance(settings, dict):
        raise ConfigurationError(f"{file} must hold a mapping, such as `{example}`.")
    return settings


class _StrictLoader(yaml.SafeLoader):
    """Rejects duplicate keys, and keeps as text the values that YAML would silently misread."""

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


def _construct_decimal(loader: _StrictLoader, node: yaml.ScalarNode) -> int | str:
    """Parse only plain decimal integers. YAML would read 0123 as octal, and 1:30 as 90."""
    digits = node.value.lstrip("+-").replace("_", "")
    is_plain = digits == "0" or (digits.isdecimal() and not digits.startswith("0"))
    return loader.construct_yaml_int(node) if is_plain else str(node.value)


_StrictLoader.add_constructor("tag:yaml.org,2002:int", _construct_decimal)
_StrictLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
