"""Converts a caller's arguments to protobuf messages, and replies to the SDK's types."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, is_dataclass
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message as ProtoMessage
from google.protobuf.timestamp_pb2 import Timestamp

from lorafleet._checks import (
    DEFAULTS_RULES,
    GENERATION_RULES,
    INTEGER,
    LABELS,
    STRING,
    TENANT_RULES,
    WEIGHTS,
    Rule,
    check,
    encode_options,
    is_integer,
    to_json,
    to_list,
)
from lorafleet.errors import InvalidRequestError
from lorafleet.types import (
    Acceptable,
    Alias,
    Defaults,
    GenerationOptions,
    Message,
    Retention,
    ToolCall,
)
from lorafleet.v1 import adapters_pb2, inference_pb2

Text = str | Sequence[int]  # or its token ids
Chat = str | Sequence[Message]  # a string is the user's only message
Accept = Acceptable | Sequence[Acceptable] | None
Labels = Mapping[str, str | float] | None  # a number is sent as its text
Keep = Retention | int | None  # a number is `keep_last`
Convert = Callable[[Any], Any]

Item = TypeVar("Item")
Parsed = TypeVar("Parsed")
RequestT = TypeVar("RequestT")

_MESSAGE_TEXT_FIELDS = ("role", "content", "tool_call_id", "name", "reasoning_content")


# Any request


@contextmanager
def encoding(what: str) -> Iterator[None]:
    """Refuses what protobuf cannot carry, such as a huge integer or a lone surrogate."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequestError(f"Cannot send {what}: {error}") from None


def build(kind: Callable[..., RequestT], **fields: object) -> RequestT:
    """Builds a message. A field that is None is left unset."""
    with encoding("the request"):
        return kind(**fields)


def checked_name(name: str) -> str:
    """Returns a handle's name. None is refused, or a slip could act on the caller's own tenant."""
    check("name", name, STRING)
    with encoding("the name"):
        name.encode()
    return name


def tenant_name(name: str | None) -> str:
    """Returns a tenant's name as it is sent.

    The fleet reads an empty name as the caller's own tenant or as all, so only None may mean that.
    """
    if name == "":
        raise InvalidRequestError("The tenant's name is empty. Give one.", param="tenant")
    return "" if name is None else name


def enum_value(field: str, value: str, choices: Sequence[str]) -> str:
    """Returns the name of an enum's value, such as `METHOD_SVD`, or refuses an unknown word."""
    if value not in choices:
        raise InvalidRequestError(
            f"The {field} must be {' or '.join(choices)}, not {value!r}.", param=field
        )
    return f"{field}_{value}".upper()


def timestamp(name: str, time: datetime | timedelta | None) -> Timestamp | None:
    """Converts a time. A timedelta counts from now, and a datetime with no zone is local."""
    if time is None:
        return None
    check(name, time, Rule(lambda value: isinstance(value, datetime | timedelta), "a datetime"))
    message = Timestamp()
    with encoding(name):
        moment = datetime.now(UTC) + time if isinstance(time, timedelta) else time
        message.FromDatetime(moment.astimezone(UTC))
    return message


def duration(name: str, span: timedelta | None) -> Duration | None:
    if span is None:
        return None
    check(name, span, Rule(lambda value: isinstance(value, timedelta), "a timedelta"))
    message = Duration()
    with encoding(name):
        message.FromTimedelta(span)
    return message


# Requests to generate


def generate_request(
    kind: Callable[..., RequestT],
    model: str,
    prompts: list[inference_pb2.Prompt],
    n: int,
    options: GenerationOptions,
) -> RequestT:
    """Builds a `GenerateRequest` or a `StreamGenerateRequest`."""
    if "n" in options:
        raise InvalidRequestError("For several answers, use complete_many or chat_many.", param="n")
    check("n", n, INTEGER)
    with encoding("the options"):
        fields = encode_options(options, GENERATION_RULES) | {"n": None if n == 1 else n}
        fields.pop("timeout", None)  # travels as the call's deadline
        adapters = fields.pop("adapters", None)
        match fields.pop("tool_choice", None):
            case {"name": name}:
                fields["forced_tool"] = name
            case str(word):
                fields["tool_choice"] = f"TOOL_CHOICE_{word.upper()}"
        return kind(model=model, prompts=prompts, options=fields, adapters=adapters)


def text_prompt(prompt: Text) -> inference_pb2.Prompt:
    with encoding("the prompt"):
        if isinstance(prompt, str):
            return inference_pb2.Prompt(text=prompt)
        is_list = isinstance(prompt, Sequence) and not isinstance(prompt, bytes)
        if not is_list or not all(map(is_integer, prompt)):
            raise InvalidRequestError("A prompt must be a string or a list of token ids.")
        return inference_pb2.Prompt(tokens=inference_pb2.TokenIds(ids=prompt))


def chat_prompt(messages: Chat) -> inference_pb2.Prompt:
    turns = [Message(role="user", content=messages)] if isinstance(messages, str) else messages
    if not isinstance(messages, Sequence) or not all(map(_is_message, turns)):
        raise InvalidRequestError(
            'Messages must be a string or a list of {"role": string, "content": string}. A message '
            'may also have "name", "tool_call_id", "reasoning_content", and "tool_calls" as an '
            "answer gives them."
        )
    with encoding("the messages"):
        return inference_pb2.Prompt(chat=inference_pb2.Chat(messages=map(_message, turns)))


def prompt_list(
    encode: Callable[[Item], inference_pb2.Prompt], prompts: Iterable[Item]
) -> list[inference_pb2.Prompt]:
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise InvalidRequestError("Give a list of prompts, even if there is only one.")
    return [encode(prompt) for prompt in prompts]


def _message(message: Mapping[str, Any]) -> inference_pb2.Message:
    calls = message.get("tool_calls") or ()
    fields = {name: message.get(name) or "" for name in _MESSAGE_TEXT_FIELDS}
    wire = (inference_pb2.ToolCall(**(asdict(c) if isinstance(c, ToolCall) else c)) for c in calls)
    if others := {k: v for k, v in message.items() if k not in fields and k != "tool_calls"}:
        fields["other_fields"] = to_json(others)
    return inference_pb2.Message(**fields, tool_calls=wire)


def _is_message(message: object) -> bool:
    return (
        isinstance(message, Mapping)
        and isinstance(message.get("role"), str)
        and (message.get("content") is not None or bool(message.get("tool_calls")))
        and all(isinstance(message.get(name), str | None) for name in _MESSAGE_TEXT_FIELDS)
    )


# Requests to manage


def push_options(
    accept: Accept,
    defaults: Defaults | None,
    promote: bool,
    labels: Labels = None,
    keep: Keep = None,
) -> adapters_pb2.PushHeader:
    """Returns a push's header with only these options set."""
    with encoding("the push's options"):
        words = to_list(accept or ())
        for word in words:
            enum_value("accept", word, get_args(Acceptable))
        sent = None if defaults is None else _defaults(defaults)
        rule = None if keep is None else adapters_pb2.Retention(**retention_fields(keep))
        return adapters_pb2.PushHeader(
            accept=words,
            defaults=sent,
            no_promote=not promote,
            labels=label_texts(labels),
            retention=rule,
        )


def label_texts(labels: Labels) -> dict[str, str] | None:
    texts: dict[str, str] | None = encode_options({"labels": labels}, {"labels": LABELS}).get(
        "labels"
    )
    return texts


def retention_fields(keep: Retention | int) -> dict[str, Any]:
    """Returns the fields of a `Retention` message."""
    forms = "a number of versions or a lorafleet.Retention"
    check(
        "keep", keep, Rule(lambda value: is_integer(value) or isinstance(value, Retention), forms)
    )
    rule = keep if isinstance(keep, Retention) else Retention(keep_last=keep)
    counts = {"keep_last": rule.keep_last, "keep_every": rule.keep_every}
    fields = encode_options(counts, dict.fromkeys(counts, INTEGER))
    return fields | {"keep_for": duration("keep_for", rule.keep_for)}


def _defaults(defaults: Defaults) -> adapters_pb2.Defaults:
    is_defaults = Rule(lambda value: isinstance(value, Defaults), "a lorafleet.Defaults")
    check("defaults", defaults, is_defaults)
    fields = encode_options(vars(defaults), DEFAULTS_RULES)
    if not defaults.chat_template_kwargs:
        fields.pop("chat_template_kwargs", None)
    return adapters_pb2.Defaults(**fields)


def tenant_settings(settings: Mapping[str, object]) -> dict[str, Any]:
    """Returns the fields of a `TenantSettings` message."""
    fields = encode_options(settings, TENANT_RULES)
    if "sources" in fields:
        fields["sources"] = {"prefixes": fields["sources"]}
    if quotas := fields.pop("quotas", None):
        fields["quotas"] = {name: limit for name, limit in quotas.items() if limit is not None}
        fields["unlimited"] = [name for name, limit in quotas.items() if limit is None]
    return fields


def expected_alias(expected: Alias | int | Mapping[int, float]) -> dict[str, object]:
    """Returns the fields of the alias that a rollback expects to find."""
    if isinstance(expected, Alias):
        return {"weights": expected.weights, "previous": expected.previous}
    if is_integer(expected):
        return {"weights": {expected: 1}}
    forms = f"an Alias, a version number or {WEIGHTS.expected}"
    check("expected", expected, Rule(WEIGHTS.accepts, forms))
    return {"weights": expected}


# Replies. The fields of the SDK's types have the names of the messages' fields.


def parse(kind: type[Parsed], reply: ProtoMessage) -> Parsed:
    """Converts a message to one of the SDK's dataclasses."""
    readers = _readers(kind, reply.DESCRIPTOR)  # type: ignore[arg-type]  # a class is hashable
    return kind(**{name: read(reply) for name, read in readers.items()})


def one(kind: type[Parsed]) -> Callable[[ProtoMessage], Parsed]:
    """Returns a parser for a reply that is one `kind`."""
    return partial(parse, kind)


def each(kind: type[Parsed], field: str) -> Callable[[ProtoMessage], list[Parsed]]:
    """Returns a parser for a reply that lists them in `field`."""
    return lambda reply: [parse(kind, item) for item in getattr(reply, field)]


def nothing(reply: ProtoMessage) -> None:
    """Parses an empty reply."""
    return


@cache
def _readers(kind: type, descriptor: Any) -> dict[str, Convert]:
    """Returns, for each of a dataclass's fields, a function that reads it from a message."""
    fields = descriptor.fields_by_name
    return {name: _reader(hint, fields[name]) for name, hint in get_type_hints(kind).items()}


def _reader(hint: Any, field: Any) -> Convert:
    name, is_optional = field.name, type(None) in get_args(hint)
    convert = _converter(get_args(hint)[0] if is_optional else hint, field)
    if is_optional and field.has_presence:
        return lambda reply: convert(getattr(reply, name)) if reply.HasField(name) else None
    return lambda reply: convert(getattr(reply, name))


def _converter(hint: Any, field: Any) -> Convert:
    """Returns a function from a protobuf field's value to the type that `hint` names."""
    if get_origin(hint) is list:
        convert = _converter(get_args(hint)[0], field)
        return lambda values: [item for item in map(convert, values) if item is not None]
    if get_origin(hint) is dict and field.message_type is None:  # JSON, in text
        return lambda text: json.loads(text or "{}")
    if get_origin(hint) is dict and field.message_type.GetOptions().map_entry:
        return lambda values: dict(sorted(values.items()))
    if get_origin(hint) is dict:  # a message of optional fields, of which we keep those set
        return lambda message: {inner.name: value for inner, value in message.ListFields()}
    if get_origin(hint) is Literal:  # unspecified, or newer than this SDK, becomes None
        return {
            value.number: word
            for value in field.enum_type.values
            for word in get_args(hint)
            if value.name.endswith(f"_{word.upper()}")
        }.get
    if hint is datetime:
        return lambda timestamp: timestamp.ToDatetime(tzinfo=UTC)
    if hint is timedelta:
        return lambda span: span.ToTimedelta()
    if isinstance(hint, type) and is_dataclass(hint):
        return one(hint)
    return lambda value: value
