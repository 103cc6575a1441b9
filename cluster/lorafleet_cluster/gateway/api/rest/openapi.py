"""Describes the endpoints in OpenAPI 3.1, from the same models that parse their requests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter
from pydantic.json_schema import JsonSchemaMode

from lorafleet.errors import BY_REASON
from lorafleet_cluster.gateway.api.rest.endpoint import JSON, Endpoint
from lorafleet_cluster.gateway.api.rest.transfers import ZIP, PushEndpoint
from lorafleet_cluster.gateway.request import Json
from lorafleet_store.names import NAME

SCHEMAS = "#/components/schemas/"
BINARY = {"schema": {"type": "string", "format": "binary"}}
REFERENCE = {"type": "string", "pattern": f"^{NAME}(@{NAME})?$"}
PATH_PARAMETERS: dict[str, Json] = {
    "name": {"schema": {"type": "string", "pattern": f"^{NAME}$"}},
    "number": {"schema": {"type": "integer", "minimum": 1}, "description": "A version's."},
    "model": {"schema": REFERENCE, "description": "`support`, `support@3` or `support@canary`."},
    "alias": {"schema": REFERENCE, "description": "`support` or `support@canary`."},
    "id": {"schema": {"type": "string"}, "description": "A key's id, which is not its secret."},
    "replica": {"schema": {"type": "string"}, "description": "Its id in the fleet's status."},
}


class Error(BaseModel):
    message: str
    type: str
    param: str | None = Field(description="The argument that is wrong.")
    code: str = Field(description="The reason, which is stable.")
    quota: str = Field("", description="The quota that was reached.")


class ErrorReply(BaseModel):
    error: Error


def describe(endpoints: Sequence[Endpoint]) -> Json:
    """Returns the OpenAPI document."""
    used: list[tuple[Any, JsonSchemaMode]] = [(ErrorReply, "serialization")]
    for each in endpoints:
        used += [(each.query_model, "validation"), (each.body_model, "validation")]
        used += [(each.reply_type, "serialization")]
    found, shared = TypeAdapter.json_schemas(
        [(kind, mode, TypeAdapter(kind)) for kind, mode in used], ref_template=SCHEMAS + "{model}"
    )
    references = {kind: schema for (kind, _), schema in found.items()}
    schemas = _Schemas(references, shared["$defs"])

    paths: dict[str, Json] = {}
    for each in endpoints:
        paths.setdefault(each.path, {})[each.method.lower()] = _operation(each, schemas)
    queries = {each.query_model.__name__ for each in endpoints}  # listed as parameters instead
    return {
        "openapi": "3.1.0",
        "info": {"title": "lorafleet management", "version": "v1"},
        "security": [{"key": []}],
        "paths": paths,
        "components": {
            "schemas": {k: v for k, v in schemas.definitions.items() if k not in queries},
            "responses": _error_responses(schemas),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


@dataclass(frozen=True)
class _Schemas:
    references: dict[Any, Json]  # by type
    definitions: dict[str, Json]  # by name

    def content(self, kind: Any) -> Json:
        return {JSON: {"schema": self.references[kind]}}

    def definition(self, model: type[BaseModel]) -> Json:
        return self.definitions[self.references[model]["$ref"].removeprefix(SCHEMAS)]


def _operation(endpoint: Endpoint, schemas: _Schemas) -> Json:
    errors = {status: {"$ref": f"#/components/responses/{status}"} for status in _error_codes()}
    operation = {
        "operationId": endpoint.verb.name,
        "tags": [endpoint.path.split("/")[2]],
        "description": f"{endpoint.description} {_access(endpoint)}",
        "parameters": _parameters(endpoint, schemas),
        "responses": _success(endpoint, schemas) | errors,
    }
    if model := endpoint.body_model:
        content = schemas.content(model)
        if isinstance(endpoint, PushEndpoint):
            content["application/octet-stream"] = BINARY
        is_required = "required" in schemas.definition(model)
        operation["requestBody"] = {"required": is_required, "content": content}
    return operation


def _access(endpoint: Endpoint) -> str:
    if "operator" in endpoint.verb.scopes:
        return "Needs an operator's key."
    return f"Needs the scope {' or '.join(f'`{scope}`' for scope in endpoint.verb.scopes)}."


def _parameters(endpoint: Endpoint, schemas: _Schemas) -> list[Json]:
    in_path = [
        {"name": name, "in": "path", "required": True, **PATH_PARAMETERS[name]}
        for name in endpoint.path_names
    ]
    query = schemas.definition(endpoint.query_model)["properties"]
    return in_path + [
        {"name": name, "in": "query", "schema": _without_null(schema)}
        for name, schema in query.items()
    ]


def _without_null(schema: Json) -> Json:
    """A query has no null: an argument is left out instead."""
    return next((each for each in schema.get("anyOf", ()) if each != {"type": "null"}), schema)


def _success(endpoint: Endpoint, schemas: _Schemas) -> Json:
    if (kind := endpoint.reply_type) is None:
        return {"204": {"description": "Done."}}
    content = {ZIP: BINARY} if kind is bytes else schemas.content(kind)
    return {"200": {"description": "Done.", "content": content}}


def _error_responses(schemas: _Schemas) -> Json:
    return {
        status: {
            "description": f"`error.code` is {' or '.join(codes)}.",
            "content": schemas.content(ErrorReply),
        }
        for status, codes in _error_codes().items()
    }


def _error_codes() -> dict[str, list[str]]:
    """Returns the codes that each status may have."""
    codes: dict[str, list[str]] = {}
    for reason, error in sorted(BY_REASON.items(), key=lambda each: each[1].http_status):
        codes.setdefault(str(error.http_status), []).append(f"`{reason.lower()}`")
    return codes
