"""A generation request, as both protocols hand it over."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

MAX_BODY_BYTES = 4 << 20


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, str]]  # each with a role and content


Prompt = str | Chat | list[int]


class Checked(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ScaledAdapter(Checked):
    name: str
    scale: float = Field(1.0, ge=-100, le=100)


class Mix(Checked):
    adapters: list[ScaledAdapter] = Field([], max_length=16)


class Options(Mix):
    max_tokens: int | None = Field(None, ge=1)  # None: until the context is full
    temperature: float = Field(1.0, ge=0, le=100)
    top_k: int | None = Field(None, ge=-1)  # 0 and -1 mean all, as other servers have it
    top_p: float = Field(1.0, gt=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16)
    logprobs: int | None = Field(None, ge=0, le=20)
    ignore_eos: bool = False
    explain: bool = False
