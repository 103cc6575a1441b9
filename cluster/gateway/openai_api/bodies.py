"""Request bodies. A parameter that we do not apply is refused, unless it changes nothing."""

from typing import Any, Literal

from pydantic import BaseModel, Field, StrictInt, field_validator, model_validator

from cluster.gateway.request import Chat, Options, Prompt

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
        return cls._rename(
            {
                name: [value] if name == "stop" and isinstance(value, str) else value
                for name, value in fields.items()
                if value not in (None, *HARMLESS_AT.get(name, ())) and name not in ALWAYS_HARMLESS
            }
        )

    @classmethod
    def _rename(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields


class CompletionBody(Body):
    prompt: str | list[StrictInt]
    max_tokens: int = Field(16, ge=1)

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if not isinstance(prompt, list) or not any(isinstance(p, str | list) for p in prompt):
            return prompt
        if len(prompt) > 1:
            raise ValueError("Send one prompt in each request")
        return prompt[0]

    def to_prompt(self) -> Prompt:
        return self.prompt


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart]

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatBody(Body):
    messages: list[Message]

    @classmethod
    def _rename(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "max_completion_tokens" in fields:
            fields["max_tokens"] = fields.pop("max_completion_tokens")
        wanted, alternatives = fields.pop("logprobs", False), fields.pop("top_logprobs", 0)
        if alternatives and not wanted:
            raise ValueError("top_logprobs needs logprobs to be true")
        return fields | {"logprobs": alternatives if wanted else None}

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
