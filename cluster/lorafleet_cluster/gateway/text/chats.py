"""Gives a request's chats what their model was trained with, and the request's own settings."""

from dataclasses import replace

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.request import Chat, Order, Prompt
from lorafleet_cluster.gateway.text.thinking import switches_for
from lorafleet_store.records import TextFormat

SHORT_TEXT = 32  # characters


def with_defaults(order: Order, text: TextFormat) -> Order:
    options = order.options
    if not all(isinstance(prompt, Chat) for prompt in order.prompts):
        if options.chat_template_kwargs:
            raise _only_for_a_chat("chat_template_kwargs")
        if options.reasoning_effort not in ("", "none"):
            raise _only_for_a_chat("reasoning_effort")
    switches = switches_for(options.reasoning_effort, text.chat_template or "")
    variables = text.template_variables | switches | options.chat_template_kwargs
    if not (variables or text.system_prompt):
        return order

    def completed(prompt: Prompt) -> Prompt:
        if not isinstance(prompt, Chat):
            return prompt
        messages = prompt.messages
        if text.system_prompt and messages and all(each["role"] != "system" for each in messages):
            messages = [{"role": "system", "content": text.system_prompt}, *messages]
        return replace(prompt, messages=messages, variables=variables)

    return replace(order, prompts=list(map(completed, order.prompts)))


def needs_a_sandbox(order: Order) -> bool:
    """Even a base's template may repeat a variable for each message, or count up to it."""
    chat = next((prompt for prompt in order.prompts if isinstance(prompt, Chat)), None)
    return chat is not None and not all(
        isinstance(value, bool | None) or (isinstance(value, str) and len(value) <= SHORT_TEXT)
        for value in chat.variables.values()
    )


def _only_for_a_chat(param: str) -> InvalidRequestError:
    return InvalidRequestError(f"{param} is for a chat. Send messages.", param=param)
