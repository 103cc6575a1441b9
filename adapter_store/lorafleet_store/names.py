"""The names that users choose. They end up in keys and paths, so their alphabet is small."""

import re
from dataclasses import dataclass

from lorafleet.errors import InvalidRequestError

NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
DEFAULT_ALIAS = "default"
DEFAULT_TENANT = "default"
MAX_QUOTED_LENGTH = 160


def quoted(value: object) -> str:
    """Returns a user's value for an error message: shortened, with control characters escaped."""
    text = repr(value)
    if len(text) <= MAX_QUOTED_LENGTH:
        return text
    half = MAX_QUOTED_LENGTH // 2
    return f"{text[:half]}...{text[-half:]}"


def check_name(name: str, whose: str = "an adapter's") -> str:
    """Returns the name if it is valid. `whose` completes the error message."""
    if not re.fullmatch(NAME, name):
        raise InvalidRequestError(
            f"{quoted(name)} cannot be {whose} name. Use up to 64 letters, digits, dots, "
            "hyphens and underscores, starting with a letter or a digit."
        )
    return name


@dataclass(frozen=True)
class Reference:
    """A tenant's way to name a version: `support`, `support@3` or `support@canary`."""

    name: str
    selector: int | str = DEFAULT_ALIAS  # a version's number, or an alias

    @classmethod
    def parse(cls, text: str) -> "Reference | None":
        """Returns None if the text is not a valid reference."""
        match = re.fullmatch(rf"({NAME})(?:@({NAME}))?", text)
        if not match:
            return None
        name, selector = match[1], match[2] or DEFAULT_ALIAS
        return cls(name, int(selector) if selector.isdigit() else selector)

    @classmethod
    def of_alias(cls, text: str) -> "Reference":
        """Parses a reference that must name an alias, and not a version's number."""
        reference = cls.parse(text)
        if reference is None or isinstance(reference.selector, int):
            raise InvalidRequestError(
                f"{quoted(text)} cannot be an alias. Write an adapter's name, alone or followed by "
                "@ and a name that is not all digits, as in support@canary."
            )
        return reference

    def __str__(self) -> str:
        return self.name if self.selector == DEFAULT_ALIAS else f"{self.name}@{self.selector}"


@dataclass(frozen=True)
class FullName:
    """One version among all tenants': `acme/support@3`, or `support@3` for the tenant `default`."""

    tenant: str
    name: str
    number: int

    @classmethod
    def parse(cls, text: str) -> "FullName":
        match = re.fullmatch(rf"(?:({NAME})/)?({NAME})@([0-9]+)", text)
        if not match:
            raise ValueError(f"write {quoted(text)} as NAME@VERSION or TENANT/NAME@VERSION")
        return cls(match[1] or DEFAULT_TENANT, match[2], int(match[3]))

    def __str__(self) -> str:
        return f"{self.tenant}/{self.name}@{self.number}"
