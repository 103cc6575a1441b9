"""Converts between protobuf messages and plain values, by the names of their fields.

An enum's value is a lower-case word without the enum's prefix: `METHOD_SVD` is "svd".
"""

import json
import re
from collections.abc import Mapping
from dataclasses import is_dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, cast

from google.protobuf.message import Message

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.management.arguments import check_num_values
from lorafleet_store.database import Page

TIMESTAMP, DURATION = "google.protobuf.Timestamp", "google.protobuf.Duration"


def set_fields(message: Message) -> dict[str, Any]:
    """Returns the fields that are set, with their values as protobuf has them."""
    return {field.name: value for field, value in message.ListFields()}


def request_fields(request: Message) -> dict[str, Any]:
    """Returns a request's fields as plain values.

    A field that cannot tell unset from empty is given as "", 0, False or no items. An enum is the
    exception: when it is unspecified it is left out, as any optional field that is unset.
    """
    return {
        field.name: _to_plain(field, getattr(request, field.name))
        for field in request.DESCRIPTOR.fields
        if not field.has_presence and not field.enum_type
    } | _message_to_dict(request)


def reply_fields(descriptor: Any, result: object) -> dict[str, Any]:
    """Returns the arguments that build a reply of this type from a verb's result.

    A list or a page goes in the reply's first field, and None makes an empty reply.
    """
    match result:
        case None:
            return {}
        case Page(items, next_token):
            return reply_fields(descriptor, items) | {"next_page_token": next_token}
        case list():
            return {descriptor.fields[0].name: _to_proto(descriptor.fields[0], result)}
        case _:
            return _record_to_dict(descriptor, result)


def _message_to_dict(message: Message) -> dict[str, Any]:
    return {field.name: _to_plain(field, value) for field, value in message.ListFields()}


def _to_plain(field: Any, value: Any) -> Any:
    if isinstance(value, Message):
        is_time = field.message_type.full_name in (TIMESTAMP, DURATION)
        return _to_time(field, value) if is_time else _message_to_dict(value)
    if isinstance(value, str | bytes | int | float):
        return _enum_word(field.enum_type, value) if field.enum_type else value
    check_num_values(len(value))
    if isinstance(value, Mapping):
        return dict(value)
    return [_to_plain(field, item) for item in value]


def _to_time(field: Any, value: Any) -> datetime | timedelta:
    """Converts a time or a duration. Protobuf can carry some that Python cannot hold."""
    try:
        if field.message_type.full_name == DURATION:
            return cast(timedelta, value.ToTimedelta())
        return cast(datetime, value.ToDatetime(UTC))
    except (ValueError, OverflowError):
        raise InvalidRequestError(
            f"{field.name} is out of range. Check its unit.", param=field.name
        ) from None


def _enum_word(enum: Any, number: Any) -> str:
    """Returns an enum value's word. A newer client's value stays a number, for a verb to refuse."""
    value = enum.values_by_number.get(number)
    return value.name.removeprefix(_enum_prefix(enum.name)).lower() if value else str(number)


@cache
def _enum_prefix(enum_name: str) -> str:
    return f"{snake_case(enum_name).upper()}_"


def snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


def _record_to_dict(descriptor: Any, record: object) -> dict[str, Any]:
    fields, converted = descriptor.fields_by_name, {}
    for name, value in vars(record).items():
        if value is not None and (value := _to_proto(fields[name], value)) is not None:
            converted[name] = value
    return converted


def _to_proto(field: Any, value: Any) -> Any:
    """Returns what a message's constructor takes for the field, or None to leave it unset."""
    if isinstance(value, str):
        return _enum_prefix(field.enum_type.name) + value.upper() if field.enum_type else value
    if isinstance(value, int | float):
        return value
    if isinstance(value, list):
        return [_to_proto(field, item) for item in value]
    if is_dataclass(value):
        return _record_to_dict(field.message_type, value) or None
    if isinstance(value, dict) and not field.message_type:  # a JSON object, in text
        return json.dumps(value) if value else None
    return value
