"""Checks what a push's header asks for, before any of its files is received."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, Json

from lorafleet.v1.adapters_pb2 import PushHeader
from lorafleet_cluster.gateway.wire import given
from lorafleet_cluster.validation import checking_a_request
from lorafleet_store.option_types import MAX_DEFAULT_BYTES, TemplateVariables
from lorafleet_store.records import Defaults, PushOptions, SamplingDefaults


def _is_short(text: str) -> str:
    if len(text.encode()) > MAX_DEFAULT_BYTES:
        raise ValueError(f"Send at most {MAX_DEFAULT_BYTES:,} bytes")
    return text


def _is_storable(variables: dict[str, Any]) -> dict[str, Any]:
    json.dumps(variables, allow_nan=False)  # a record would hold null in the place of NaN
    return variables


class _Sent(SamplingDefaults):
    """Under the names that the caller used, so that a refusal names them too."""

    chat_template_kwargs: Annotated[
        Json[TemplateVariables], BeforeValidator(_is_short), AfterValidator(_is_storable)
    ] = Field({})
    system_prompt: Annotated[str | None, BeforeValidator(_is_short)] = None


def options_of(header: PushHeader) -> PushOptions:
    with checking_a_request():
        sent = _Sent.model_validate(given(header.defaults))
        defaults = Defaults(
            sampling=SamplingDefaults(**sent.model_dump(include={*SamplingDefaults.model_fields})),
            template_variables=sent.chat_template_kwargs,
            system_prompt=sent.system_prompt,
        )
        return PushOptions.model_validate({"accept": set(header.accept), "defaults": defaults})
