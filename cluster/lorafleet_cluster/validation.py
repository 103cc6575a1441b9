"""Turns pydantic's validation errors into messages for whoever sent the input."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from lorafleet.errors import InvalidRequestError

MAX_ERRORS_SHOWN = 5
UNKNOWN_FIELD = "Not supported. Check its spelling, or leave it out"
MESSAGE_OVERRIDES = {
    "extra_forbidden": UNKNOWN_FIELD,
    "unexpected_keyword_argument": UNKNOWN_FIELD,  # of a dataclass
    "tuple_type": "Input should be a list",
    "model_type": "Input should be a mapping of keys to values",  # without our class's name
}


def describe_errors(error: ValidationError) -> str:
    """Return a sentence for each of the first few errors."""
    sentences = []
    for problem in error.errors()[:MAX_ERRORS_SHOWN]:
        location = ".".join(str(part)[:60] for part in problem["loc"])
        message = MESSAGE_OVERRIDES.get(
            problem["type"], problem["msg"].removeprefix("Value error, ")
        )
        if problem["type"] == "too_short" and problem["input"]:
            continue  # the list is short only because its items were rejected
        sentences.append(f"{location}: {message}." if location else f"{message}.")
    return " ".join(sentences)


@contextmanager
def validating_request() -> Iterator[None]:
    """Raise InvalidRequestError for a ValidationError in the block."""
    try:
        yield
    except ValidationError as error:
        raise InvalidRequestError(
            describe_errors(error), param=_first_invalid_param(error)
        ) from None


def _first_invalid_param(error: ValidationError) -> str | None:
    """Return the path of the first invalid field, such as `messages[0].role`."""
    steps = (f"[{s}]" if isinstance(s, int) else f".{s[:60]}" for s in error.errors()[0]["loc"])
    return "".join(steps).removeprefix(".") or None
