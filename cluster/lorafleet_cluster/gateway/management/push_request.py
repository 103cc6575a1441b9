"""What a push says before its files' bytes, and the checks of it."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, Json

from lorafleet_cluster.gateway.management.upload import FileHeader
from lorafleet_cluster.validation import validating_request
from lorafleet_store.records import (
    MAX_DEFAULT_BYTES,
    Defaults,
    PushOptions,
    SamplingDefaults,
    TemplateVariables,
)


class PushRequest(BaseModel):
    """What a push says before its files' bytes. Its fields are those of gRPC's `PushHeader`."""

    name: str = ""
    base: str = ""
    files: list[FileHeader] = []
    uri: str = ""
    hub_token: str = Field("", repr=False)
    no_promote: bool = False
    accept: list[str] = []
    defaults: dict[str, Any] = {}  # `options` checks them, so that a refusal names the bare field
    labels: dict[str, str] = {}
    retention: dict[str, Any] | None = None
    from_memory: bool = False
    vocab_size: int = 0

    def options(self) -> PushOptions:
        """Returns what the push asks for beside its files, or refuses a wrong value."""
        with validating_request():
            sent = _RequestedDefaults.model_validate(self.defaults)
            sampling = sent.model_dump(include=set(SamplingDefaults.model_fields))
            defaults = Defaults(
                sampling=SamplingDefaults(**sampling),
                template_variables=sent.chat_template_kwargs,
                system_prompt=sent.system_prompt,
            )
            as_sent = self.model_dump(include={"labels", "retention", "from_memory", "vocab_size"})
            return PushOptions(accept=set(self.accept), defaults=defaults, **as_sent)


def _check_length(text: str) -> str:
    if len(text.encode()) > MAX_DEFAULT_BYTES:
        raise ValueError(f"Send at most {MAX_DEFAULT_BYTES:,} bytes")
    return text


def _check_storable(variables: dict[str, Any]) -> dict[str, Any]:
    json.dumps(variables, allow_nan=False)  # a record would hold null in the place of NaN
    return variables


class _RequestedDefaults(SamplingDefaults):
    """A version's defaults under the names that callers use, so that a refusal uses them too."""

    chat_template_kwargs: Annotated[
        Json[TemplateVariables], BeforeValidator(_check_length), AfterValidator(_check_storable)
    ] = Field({})
    system_prompt: Annotated[str | None, BeforeValidator(_check_length)] = None
