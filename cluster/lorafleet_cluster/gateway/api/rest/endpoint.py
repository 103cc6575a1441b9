"""Mounts a verb that takes and returns JSON. Its signature is all that describes it."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, create_model
from pydantic_core import from_json, to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.access.auth import Caller
from lorafleet_cluster.gateway.api.dialect import read_body
from lorafleet_cluster.gateway.management.arguments import check_num_values
from lorafleet_cluster.gateway.management.verbs import ManagementContext, Verb
from lorafleet_cluster.validation import validating_request
from lorafleet_store.database import Page
from lorafleet_store.names import quoted

JSON = "application/json"
MAX_JSON_BYTES = 512 << 10  # room for a version's defaults, which are the longest arguments
HEADERS = {"cache-control": "no-store"}  # a reply may hold a key's secret

Model = TypeVar("Model", bound=BaseModel)


class Arguments(BaseModel):
    """Refuses unknown fields, so that a misspelt `dry_run` deletes nothing."""

    model_config = ConfigDict(extra="forbid")


@dataclass(frozen=True)
class Endpoint:
    """A verb at a method and a path.

    The path holds the arguments that it names. The others are in the query of a GET or a DELETE,
    and otherwise in a JSON body.
    """

    method: str
    path: str
    verb: Verb[..., Any]

    @property
    def description(self) -> str:
        return self.verb.description

    @property
    def path_names(self) -> list[str]:
        return re.findall(r"\{(\w+)\}", self.path)

    @cached_property
    def query_model(self) -> type[BaseModel]:
        return self._model_of_rest() if self.method in ("GET", "DELETE") else Arguments

    @cached_property
    def body_model(self) -> type[BaseModel] | None:
        return None if self.method in ("GET", "DELETE") else self._model_of_rest()

    @cached_property
    def reply_type(self) -> Any:
        """The verb's record, an object around its list or its page, or None for no body."""
        result = self.verb.result_type
        if get_origin(result) not in (list, Page):
            return result
        fields: dict[str, Any] = {"items": list[get_args(result)[0]]}  # type: ignore[misc]
        if get_origin(result) is Page:
            fields["next_page_token"] = str
        return create_model(self._title("Reply"), **fields)

    async def respond(
        self, context: ManagementContext, caller: Caller, request: Request, send: Send
    ) -> None:
        with validating_request():
            arguments = dict(self._path_model.model_validate(request.path_params))
        arguments |= dict(self.parse_query(request))
        with caller.cancel_on_revoke():
            body = await read_body(request, MAX_JSON_BYTES)
        arguments |= dict(parse_json(self.body_model or Arguments, body))
        result = await self.verb(context, caller, **arguments)
        await self.reply(result)(request.scope, request.receive, send)

    def parse_query(self, request: Request) -> BaseModel:
        """Returns the query's arguments. Only one that is a list may be repeated."""
        query, fields = request.query_params, self.query_model.model_fields
        values: dict[str, str | list[str]] = {}
        for name in query:
            if name not in fields and self.body_model and name in self.body_model.model_fields:
                raise InvalidRequestError(f"Send {name} in the JSON body.", param=name)
            if name in fields and get_origin(fields[name].annotation) is list:
                values[name] = query.getlist(name)
            elif len(query.getlist(name)) > 1:
                raise InvalidRequestError(f"The query has {quoted(name)} twice. Give it once.")
            else:
                values[name] = query[name]
        with validating_request():
            return self.query_model.model_validate(values)

    def reply(self, result: object) -> Response:
        match result:
            case None:
                return Response(status_code=204, headers=HEADERS)
            case Page(items, next_token):
                result = {"items": items, "next_page_token": next_token}
            case list():
                result = {"items": result}
        return Response(to_json(result), headers=HEADERS, media_type=JSON)

    @cached_property
    def _path_model(self) -> type[BaseModel]:
        return self._model_of(self.path_names, "Path")

    def _model_of_rest(self) -> type[BaseModel]:
        """Returns a model of the verb's arguments that are not in the path."""
        return self._model_of(
            self.verb.arguments_model.model_fields.keys() - self.path_names, "Request"
        )

    def _model_of(self, names: Collection[str], suffix: str) -> type[BaseModel]:
        fields: dict[str, Any] = {
            name: (field.annotation, field)
            for name, field in self.verb.arguments_model.model_fields.items()
            if name in names
        }
        return create_model(self._title(suffix), __base__=Arguments, **fields)

    def _title(self, suffix: str) -> str:
        return self.verb.name.title().replace("_", "") + suffix


def parse_json(model: type[Model], body: bytes) -> Model:
    """Parses a body, which may be empty. It is strict, or `"keep_last": false` would mean 0."""
    if (text := json_text(body)) is None:
        raise InvalidRequestError("The body is not text in UTF-8 or UTF-16. Send JSON in UTF-8.")
    _limit_values(text)
    with validating_request():
        return model.model_validate_json(text or "{}", strict=True)


def _limit_values(text: str) -> None:
    values: list[Any] = []
    with suppress(ValueError):  # pydantic then says what is wrong
        values.append(from_json(text))
    for value in values:  # which grows
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
            check_num_values(len(values))


def json_text(body: bytes) -> str | None:
    """Decodes a body as `json.loads` would, or returns None if it is not text."""
    try:
        return body.decode(json.detect_encoding(body))
    except UnicodeDecodeError:
        return None
