"""How a merge is to be made."""

from typing import Self

from pydantic import Field, PositiveInt, model_validator

from lorafleet.types import MergeMethod
from lorafleet_store.records import Record

SETTINGS = {
    "sum": (),
    "svd": ("rank",),
    "ties": ("rank", "density"),
    "dare": ("rank", "density", "seed"),
}


class Recipe(Record):
    method: MergeMethod = "sum"
    rank: PositiveInt | None = None  # None: the largest of the adapters'
    density: float = Field(0.5, gt=0, le=1)
    seed: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _nothing_in_vain(self) -> Self:
        for name, field in type(self).model_fields.items():
            is_used = name in ("method", *SETTINGS[self.method])
            if not is_used and getattr(self, name) != field.default:
                methods = [method for method, names in SETTINGS.items() if name in names]
                raise ValueError(
                    f"The method {self.method} takes no {name}. Leave it out, or choose "
                    + " or ".join(methods)
                )
        return self

    def __str__(self) -> str:
        given = self.model_dump(include=set(SETTINGS[self.method]), exclude_none=True)
        return ", ".join([self.method, *(f"{name} {value}" for name, value in given.items())])
