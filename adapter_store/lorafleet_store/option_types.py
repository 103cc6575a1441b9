"""The values that an option may take, whether a request gives it or a version's defaults do."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field
from pydantic_core import to_json

MAX_DEFAULT_BYTES = 64 << 10  # of a version's system prompt, and of its variables. Redis holds them
MAX_VARIABLES = 100
MAX_VARIABLE_BYTES = 1 << 20  # in all, as JSON
# The request's own fields set these. The rest would tell transformers what to render, and how.
RESERVED_VARIABLES = {
    "messages",
    "tools",
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversation",
    "conversations",
    "return_assistant_tokens_mask",
    "tokenize",
}


def _for_a_template(variables: dict[str, Any]) -> dict[str, Any]:
    if reserved := variables.keys() & RESERVED_VARIABLES:
        raise ValueError(f"{min(reserved)} cannot be set as a template's variable. Leave it out")
    if len(variables) > MAX_VARIABLES or len(to_json(variables)) > MAX_VARIABLE_BYTES:
        raise ValueError(
            f"Send at most {MAX_VARIABLES} variables, of {MAX_VARIABLE_BYTES >> 20} MiB in all"
        )
    return variables


Temperature = Annotated[float, Field(ge=0, le=100)]
TopK = Annotated[int, Field(ge=-1, lt=2**31)]  # 0 and -1 mean all, as other servers have it
Probability = Annotated[float, Field(ge=0, le=1)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
TemplateVariables = Annotated[dict[str, Any], AfterValidator(_for_a_template)]
