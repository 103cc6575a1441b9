"""Tokens are never lost, repeated or changed."""

from tests.chaos.checker.versions import weights_of


def references_for(history, call):
    """More than one only if it is not known which version answered."""
    if not call.number:
        return [reference for reference in history.references if reference.case == call.case]
    weights = weights_of(history, call.tenant, call.name, call.number, call.digest)
    return [history.reference(call.case, each) for each in weights]


def wrong_answers(history):
    for call in history.calls:
        if not any(agrees(call, reference) for reference in references_for(history, call)):
            yield f"not its version's answer, nor the start of it: {call}"


def short_successes(history):
    for call in history.calls:
        if not (call.finish_reason or call.error or call.is_cancelled):
            yield f"it ended with neither a finish reason nor an error: {call}"


def agrees(call, reference):
    if not call.finish_reason:
        is_prefix = call.token_ids == reference.token_ids[: len(call.token_ids)]
        return is_prefix and reference.text.startswith(call.text)
    usage = [reference.prompt_tokens, len(reference.token_ids)]
    expected = (reference.token_ids, reference.text, reference.finish_reason, usage)
    return (call.token_ids, call.text, call.finish_reason, call.usage) == expected
