"""Request bodies. A parameter that we do not apply is refused, unless it changes nothing."""

from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator, model_validator

from cluster.gateway.request import Chat, Options, Prompt
from lorafleet.errors import InvalidRequestError

# Clients send these whether or not their user set them.
HARMLESS_AT: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "store": (False,),
}
ALWAYS_HARMLESS = {"user", "metadata"}


class StreamOptions(BaseModel):
    include_usage: bool = False


class Body(Options):
    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: [value] if name == "stop" and isinstance(value, str) else value
            for name, value in fields.items()
            if value not in (None, *HARMLESS_AT.get(name, ()))
            and name not in ALWAYS_HARMLESS
            and not (name == "logprobs" and value is False)  # which is not the same as 0
        }

    def to_options(self) -> Options:
        return self


class CompletionBody(Body):
    prompt: str | list[int]
    max_tokens: int = Field(16, ge=1)

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        are_ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
        if not (isinstance(prompt, str) or are_ids):
            raise ValueError("Send one text, or one list of token ids")
        return prompt

    def to_prompt(self) -> Prompt:
        return self.prompt


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel, extra="forbid"):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart]

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, fields: Any) -> Any:
        """Clients send a reply back as they got it, with its empty fields."""
        if not isinstance(fields, dict):
            return fields
        if isinstance(text := fields.get("content"), str):
            fields = fields | {"content": [{"type": "text", "text": text}]}
        return {name: value for name, value in fields.items() if value not in (None, [])}


class ChatBody(Body):
    messages: list[Message]
    max_completion_tokens: int | None = Field(None, ge=1)
    top_logprobs: int = Field(0, ge=0, le=20)  # here `logprobs` says only whether

    def to_options(self) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.")
        return self.model_copy(
            update={
                "max_tokens": self.max_completion_tokens or self.max_tokens,
                "logprobs": self.top_logprobs if self.logprobs else None,
            }
        )

    def to_prompt(self) -> Prompt:
        return Chat(
            [
                {
                    "role": "system" if message.role == "developer" else message.role,
                    "content": "\n".join(part.text for part in message.content),
                }
                for message in self.messages
            ]
        )
