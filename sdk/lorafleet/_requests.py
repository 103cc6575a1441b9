"""From a caller's arguments to protobuf messages."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar, get_args

from lorafleet import types
from lorafleet.errors import InvalidRequestError
from lorafleet.options import GenerationOptions, checked, is_integer
from lorafleet.v1 import adapters_pb2, inference_pb2, tenants_pb2

Request = TypeVar("Request")


@contextmanager
def encoding(what: str) -> Iterator[None]:
    """Refuses what protobuf cannot carry, such as a huge integer or a lone surrogate."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"Cannot send {what}: {error}") from None


def request(kind: Callable[..., Request], **fields: object) -> Request:
    """A field that is None is left unset."""
    with encoding("the request"):
        return kind(**fields)


def model_name(name: str) -> str:
    with encoding("the model's name"):
        return inference_pb2.GenerateRequest(model=name).model


def plain_prompt(prompt: str | Sequence[int]) -> inference_pb2.Prompt:
    with encoding("the prompt"):
        if isinstance(prompt, str):
            return inference_pb2.Prompt(text=prompt)
        is_list = isinstance(prompt, Sequence) and not isinstance(prompt, bytes)
        if not is_list or not all(map(is_integer, prompt)):
            raise InvalidRequestError("A prompt must be a string or a list of token ids.")
        return inference_pb2.Prompt(tokens=inference_pb2.TokenIds(ids=prompt))


def chat_prompt(messages: str | Sequence[types.Message]) -> inference_pb2.Prompt:
    turns = (
        [types.Message(role="user", content=messages)] if isinstance(messages, str) else messages
    )
    if not isinstance(messages, Sequence) or not all(map(_is_message, turns)):
        raise InvalidRequestError(
            'Messages must be a string or a list of {"role": string, "content": string}.'
        )
    with encoding("the messages"):
        chat = inference_pb2.Chat(messages=[inference_pb2.Message(**each) for each in turns])
    return inference_pb2.Prompt(chat=chat)


def _is_message(message: object) -> bool:
    return (
        isinstance(message, Mapping)
        and set(message) == {"role", "content"}
        and all(isinstance(value, str) for value in message.values())
    )


def generation(
    kind: Callable[..., Request],
    model: str,
    prompt: inference_pb2.Prompt,
    options: GenerationOptions,
) -> Request:
    fields = checked(options)
    fields.pop("timeout", None)  # travels as the call's deadline
    adapters = [dict(each) for each in fields.pop("adapters", ())]
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    with encoding("the options"):
        return kind(model=model, prompts=[prompt], options=fields, adapters=adapters)


def merge(
    name: str, adapters: Sequence[types.ScaledAdapter], method: str, **settings: object
) -> adapters_pb2.MergeAdaptersRequest:
    terms = [dict(each) for each in checked({"adapters": adapters}).get("adapters", ())]
    chosen = _choice("method", method, get_args(types.MergeMethod))
    return request(
        adapters_pb2.MergeAdaptersRequest, name=name, adapters=terms, method=chosen, **settings
    )


def pull(model: str, format: str) -> adapters_pb2.PullAdapterRequest:
    chosen = _choice("format", format, get_args(types.PullFormat))
    return request(adapters_pb2.PullAdapterRequest, model=model, format=chosen)


def update_tenant(
    name: str, sources: Sequence[str] | None, **fields: object
) -> tenants_pb2.UpdateTenantRequest:
    listed = [sources] if isinstance(sources, str) else sources
    prefixes = None if listed is None else {"prefixes": listed}
    return request(tenants_pb2.UpdateTenantRequest, name=name, sources=prefixes, **fields)


def _choice(field: str, value: str, choices: Sequence[str]) -> str:
    """The name of the enum's value."""
    if value not in choices:
        raise InvalidRequestError(f"The {field} must be {' or '.join(choices)}, not {value!r}.")
    return f"{field}_{value}".upper()
