"""Names that users choose. They end up in keys and paths, so they come from a small alphabet."""

import re
from dataclasses import dataclass

from lorafleet.errors import InvalidRequestError

NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
DEFAULT_ALIAS = "default"


def quoted(text: str) -> str:
    """Users' text, made safe and short enough for an error message."""
    return repr(text if len(text) <= 80 else text[:80] + "…")


def check_name(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise InvalidRequestError(
            f"{quoted(name)} cannot be an adapter's name. Use up to 64 letters, digits, dots, "
            "hyphens and underscores, starting with a letter or a digit."
        )
    return name


@dataclass(frozen=True)
class Reference:
    """`support`, `support@3` or `support@canary`."""

    name: str
    selector: int | str = DEFAULT_ALIAS  # a version's number, or an alias

    @classmethod
    def parse(cls, text: str) -> "Reference | None":
        match = re.fullmatch(rf"({NAME})(?:@({NAME}))?", text)
        if not match:
            return None
        name, selector = match[1], match[2] or DEFAULT_ALIAS
        return cls(name, int(selector) if selector.isdigit() else selector)
